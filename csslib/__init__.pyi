from .adaptation.adapter import SegmenterAdapter as SegmenterAdapter
from .adaptation.add_classes import add_classes as add_classes
from .config import Config as Config
from .errors import UserError as UserError
from .losses.objective import SGDKDDLoss as SGDKDDLoss
from .methods import Method as Method
from .methods import Plugin as Plugin
from .protocol import train as train
from .runs.planning import plan as plan
from .runs.run import load as load
from .runs.run import open_run as open_run
from .runtime.callbacks import Callback as Callback
from .runtime.callbacks import TensorBoardCallback as TensorBoardCallback
from .sweeps import sweep as sweep
from .tools.check import check as check
from .tools.edit import edit as edit
from .tools.evaluate import evaluate as evaluate
from .tools.export import export as export
from .tools.extend import extend as extend
from .tools.teach import teach as teach

__version__: str
