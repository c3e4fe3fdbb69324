"""The gradient norm of each weighted loss term during step 1 of the CamVid trial, for the rows that it compares.

python figures/gradient_norms.py --data $CSSLIB_DATA
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from measure import read_records, resolve_paths
from published_studies import CAMVID_TRIAL, HELD_OUT, select_rows
from running import train_first_step

import csslib
from csslib.methods import METHODS

ROWS = ("plop", "PLOP", "SGD + KDD", "SGD + KDD, no RC")
INTERVAL = 5  # iterations between measurements


def measure_norms(settings, runs_directory, output_directory):
    """The median norm of each weighted term's gradient with respect to the backbone's parameters."""
    norms = defaultdict(list)

    class Measured(METHODS[settings["method"]]):
        def before_step(self, step):
            super().before_step(step)
            self.step, self.iteration = step, 0

        def loss(self, student, teacher, labels):
            terms = super().loss(student, teacher, labels)
            self.iteration += 1
            if self.iteration % INTERVAL == 2:
                parameters = [each for each in self.step.network.encoder.parameters() if each.requires_grad]
                for name, term in terms.items():
                    gradients = torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
                    norm = torch.nn.utils.get_total_norm(gradients).item()
                    norms[name].append(self.weights(self.step).get(name, 1) * norm)
            return terms

    base = train_first_step(csslib.plan(**settings), runs_directory).path
    csslib.train(**settings | {"method": Measured, "base": base, "out": output_directory})
    return {name: round(median(values), 4) for name, values in norms.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--into", type=Path, default=Path(__file__).parent / "measured")
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"), help="holds the search's step 0s")
    options = parser.parse_args()
    rows = select_rows(lambda study: read_records(options.into / f"{study}.json"))
    path = options.into / "published_gradient_norms.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results["command"] = "python figures/gradient_norms.py --data $CSSLIB_DATA"
    for label in (label for label in ROWS if label not in results):
        settings = resolve_paths(CAMVID_TRIAL | HELD_OUT | rows[label] | {"last_step": 1}, options)
        with tempfile.TemporaryDirectory() as directory:
            results[label] = measure_norms(settings, options.runs, Path(directory) / "run")
        path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
