"""Overrides of `sgd_kdd`'s settings that isolate each component, and the tables of their results."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from csslib import results
from csslib.metrics import SCORES

Overrides = dict[str, Any]
REFERENCE_POOLING_WEIGHT = 0.01  # of PLOP's and RCIL's poolings
FAST_TRUNK = {"later_lr": 5e-5, "later_classifier_lr": 1e-4}  # at `vit`, five times the default backbone rate
NEITHER = {"weights": {"sgd": 0, "kdd": 0}}


def _build_tables(**pooling_weight: float) -> dict[str, dict[str, Overrides]]:
    def build_row(name: str, **weights: float) -> Overrides:
        return {"pooling": name, "weights": pooling_weight | weights}

    return {
        "Table 4": {
            "neither": NEITHER,  # this row and the next are not in the paper
            "KDD": {"weights": {"sgd": 0}},
            "PLOP": build_row("strip", kdd=0),
            "RCN": build_row("spatial_channel", kdd=0),
            "SGD": {"weights": {"kdd": 0}},
            "PLOP + KDD": build_row("strip"),
            "RCN + KDD": build_row("spatial_channel"),
            "SGD + KDD": {},
        },
        "Table 5": {
            **{str(kernels): {"kernels": kernels} for kernels in ((8, 8, 8), (4, 4, 4), (2, 2, 2), (2, 4, 8))},
            "(8, 4, 2)": {},
        },
        "Table 6": {
            **{name: build_row(name) for name in ("strip", "spatial", "channel", "spatial_channel")},
            "max": {"pooling": "max"},
            "group": {},
        },
    }


# The rows of the paper's Tables 4 to 6. The published recipe's distance has units, so the other methods' poolings
# come with the weight that their authors gave them. The stable recipe's has none, so all poolings have SGD's.
ABLATIONS = _build_tables(sgd=REFERENCE_POOLING_WEIGHT)
STABLE_ABLATIONS = _build_tables()

# Each mitigation at the `vit` preset: the settings without it, and with it.
REMEDIES: dict[str, tuple[Overrides, Overrides]] = {
    # With no warm-up, the main phase must learn the new class, and gets `finetune`'s rate for that.
    "warm-up": ({"later_warmup": 0, "later_classifier_lr": 0.01}, {}),
    "prior correction": ({"prior": 0}, {}),
    "replay": ({}, {"method": "sgd_kdd_plus"}),  # instead of synthetic negatives and prior correction
    "a slow trunk": (FAST_TRUNK | NEITHER, NEITHER),
    "SGD + KDD, slow trunk": (NEITHER, {}),
    "SGD + KDD, fast trunk": (FAST_TRUNK | NEITHER, FAST_TRUNK),
    "fusion, fast trunk": (FAST_TRUNK | NEITHER, FAST_TRUNK | NEITHER | {"fusion": True}),
    "class balance": ({}, {"balance": 0.2}),
}


def beside_the_paper(number: int, runs: results.Source) -> pd.DataFrame:
    """Return Table `number` (4 to 6) from `runs` with labels such as "Table 4: SGD", beside the paper's figures."""
    rows = {f"Table {number}: {row}": row for row in ABLATIONS[f"Table {number}"]}
    measured = _select_rows(results.table(runs, columns=None), rows).fillna({"all": "not run"}).fillna("")
    paper = results.as_printed(number).droplevel(0, axis=1).reindex(measured.index, fill_value="–")
    return pd.concat({"ours, measured": measured, "paper, quoted": paper}, axis=1)


def final_scores(table: str, runs: results.Source) -> pd.Series:
    """The final mIoU over all classes, by row, of the runs whose labels are `table`, a colon and the row."""
    scores = results.as_frame(runs).query("final").groupby("label", sort=False)["all"].mean()
    rows = [label.removeprefix(f"{table}: ") for label in scores.index if label.startswith(f"{table}: ")]
    return _select_rows(scores, {f"{table}: {row}": row for row in ABLATIONS.get(table, rows)}).dropna()


def remedy_table(runs: results.Source) -> pd.DataFrame:
    """For each remedy that has both its runs: the final mIoU without it and with it, and the gain in each score."""
    scores = results.as_frame(runs).query("final").groupby("label")[list(SCORES)].mean()
    without, enabled = (
        _select_rows(scores, {f"{name}: {side}": name for name in REMEDIES}) for side in ("without", "with")
    )
    gains = (enabled - without)[["all", "old", "new", "background"]]
    table = pd.concat(
        {"mIoU": pd.DataFrame({"without": without["all"], "with": enabled["all"]}), "gain": gains}, axis=1
    )
    return table.dropna(subset=[("gain", "all")]).sort_values(("gain", "all"), ascending=False)


def _select_rows(table: Any, names: Mapping[str, str]) -> Any:
    """Return the rows of `table` that are keys of `names`, in that order, renamed to its values."""
    return table.reindex(list(names)).rename(index=names).rename_axis(None)
