"""Tables of final scores, as in the paper, and their export as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from csslib.errors import UserError
from csslib.metrics import SCORES
from csslib.results.grouping import append_suffixes, describe_differences
from csslib.results.records import Source, as_frame
from csslib.runs.files import write_atomically


def table(runs: Source, rows: Sequence[str] = ("label",), columns: str | None = "protocol") -> pd.DataFrame:
    """Tabulate the final mIoU and the background's IoU.

    Runs that differ in more than their seed get separate rows, labeled with the differences. An unfinished run has
    no scores.

    Args:
        runs: Anything that `load_records` takes.
        rows: The columns of `as_frame` that index the rows.
        columns: The column of `as_frame` that groups the columns, or None for one group.

    Returns:
        Strings: the mean ± standard deviation over the seeds, and the number of seeds.

    Example:
        >>> table(["runs/a", "runs/sweep"], rows=["label", "recipe"])
    """
    last_steps = as_frame(runs).query("last").copy()
    keys = [*rows, columns] if columns else list(rows)
    scores = [name for name in SCORES if name in last_steps]
    last_steps.loc[~last_steps.final, scores] = float("nan")
    label_key = "label" if "label" in rows else keys[max(0, len(rows) - 1)]
    differences = describe_differences(last_steps, keys)
    last_steps[label_key] = append_suffixes(last_steps[label_key], differences, last_steps.unfinished)
    if last_steps.duplicated([*keys, "seed"]).any():
        raise UserError("Some runs would share a cell though their seed is the same. Add to `rows`, or label them.")
    groups = last_steps.groupby(keys, sort=False, dropna=False)
    cells = groups[scores].agg(format_mean_std).assign(seeds=groups.size().astype(str))
    if columns is None:
        return cells
    column_groups = {value: cells.xs(value, level=columns) for value in last_steps[columns].unique()}
    return pd.concat(column_groups, axis=1).fillna("")


def format_mean_std(values: pd.Series) -> str:
    """Format `values` like "42.0 ± 2.8", or as a dash if all are missing."""
    if values.isna().all():
        return "–"
    return f"{values.mean():.1f}" + (f" ± {values.std():.1f}" if len(values) > 1 else "")


def save(table: pd.DataFrame, folder: str | Path, name: str = "table") -> list[Path]:
    """Write a table as CSV, Markdown and LaTeX, replacing files of the same name.

    Args:
        table: Any data frame.
        folder: The output directory.
        name: The stem of the three files.

    Returns:
        The paths of the files.
    """
    paths = []
    for suffix, convert in {"csv": to_csv, "md": to_markdown, "tex": to_latex}.items():
        paths.append(Path(folder).expanduser().absolute() / f"{name}.{suffix}")
        with write_atomically(paths[-1]) as file:
            file.write_text(convert(table), encoding="utf-8", newline="")
    return paths


def to_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    formula = re.compile(r"\s*[=+@]|\s*-(?![\d.]+$)")
    return _map_strings(table, lambda text: f"'{text}" if formula.match(text) else text).to_csv(index=False)


def to_markdown(table: pd.DataFrame) -> str:
    """Format `table` as Markdown, with its text escaped."""
    escaped = _map_strings(table, lambda text: re.sub(r"([\\`*_|<>\[\]$&~])", r"\\\1", " ".join(text.split())))
    rows = [list(escaped.columns), ["---"] * escaped.shape[1], *escaped.to_numpy()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def to_latex(table: pd.DataFrame) -> str:
    """Format `table` as a LaTeX tabular, with its text escaped."""
    styler = _map_strings(table, str).style.hide().format(escape="latex").format_index(escape="latex", axis=1)
    latex = styler.to_latex(hrules=True)
    return latex.replace("±", r"$\pm$").replace("<", r"\textless{}").replace(">", r"\textgreater{}")


def _map_strings(table: pd.DataFrame, convert: Callable[[str], str]) -> pd.DataFrame:
    """Flatten the index and the header of `table`, and apply `convert` to every cell and column name."""
    header = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in table.columns]
    return table.set_axis(header, axis=1).reset_index().map(lambda value: convert(str(value))).rename(columns=convert)
