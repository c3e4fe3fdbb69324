"""How closely an edited model repeats its parent: python tests/benchmarks/editing.py [RUN]

RUN knows the underwater classes; by default it is notebook 09's first model.
"""

import sys
import tempfile

import numpy as np

import csslib
from csslib.data.sources import open_dataset
from csslib.tools.practice import first_model

run = csslib.open_run(sys.argv[1]) if sys.argv[1:] else first_model()
images = [sample.photo() for sample in open_dataset("underwater").val[::8]]
ids = {name: class_id for class_id, name in csslib.load(run).classes.items()}


def predict_pixels(run):
    return np.concatenate([mask.ravel() for mask in csslib.load(run).predict(images)])


before = predict_pixels(run)
for names in (["fish", "wreck"], ["background", "fish"]):  # to remove a class is to merge it with the background
    with tempfile.TemporaryDirectory() as out:
        after = predict_pixels(csslib.edit(run, merge={"both": names}, out=out))
    parts = [ids[name] for name in names]
    kept = ", ".join(f"{(after[before == ids[name]] == parts[0]).mean():.0%} of {name}" for name in names)
    same = after == np.where(np.isin(before, parts), parts[0], before)
    print(f"{' + '.join(names)}: takes {kept}; {same.mean():.1%} of all pixels agree, on {len(images)} photos")
