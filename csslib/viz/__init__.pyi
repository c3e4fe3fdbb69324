from .charts import Chart as Chart
from .charts import accuracy_against_time as accuracy_against_time
from .charts import bars as bars
from .charts import forgetting_map as forgetting_map
from .charts import heat_table as heat_table
from .charts import lines as lines
from .charts import miou_curves as miou_curves
from .image_grid import ImageGrid as ImageGrid
from .image_grid import heat as heat
from .predictions import clearest as clearest
from .predictions import each_step as each_step
from .predictions import gallery as gallery
from .predictions import labels_by_step as labels_by_step
from .predictions import predictions_by_step as predictions_by_step
from .predictions import varied as varied

def __getattr__(name: str) -> object: ...
