"""Labels that distinguish runs, so that only runs that differ in their seed alone are averaged."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from csslib.config import Config
from csslib.runs.files import flatten_weights

TOP_LEVEL_CONDITIONS = ("data", "method", "task", "setting", "order", "recipe", "backbone")


def get_conditions(record: dict[str, Any]) -> dict[str, Any]:
    """Return every setting but the seed that determined the scores of `record`."""
    conditions = {name: record[name] for name in TOP_LEVEL_CONDITIONS if record.get(name) is not None}
    conditions |= record.get("conditions") or flatten_weights(record.get("settings", {}))
    return {name: value for name, value in conditions.items() if name != "seed"}


def describe_differences(frame: pd.DataFrame, keys: Sequence[str], only: Collection[str] = ()) -> pd.Series:
    """Describe how each row's run differs from the others in its group.

    Every differing setting that the user specified is named, as is a specified method-specific one that other groups
    lack, such as `pooling`. A derived setting is named only if the runs could not be distinguished without it.

    Args:
        frame: Rows with the columns `conditions`, `specified` and `data_name`.
        keys: The columns that define a group.
        only: The conditions to compare. By default, all.

    Returns:
        One string per row, such as "lr=0.1"; empty if its group has no differences.
    """
    descriptions = pd.Series("", frame.index, dtype=object)
    common = set.intersection(*map(set, frame.specified))
    for _, group in frame.groupby(list(keys), sort=False, dropna=False) if keys else [((), frame)]:
        values = pd.DataFrame(map(_format_conditions, group.conditions), group.index).fillna("")
        if "data" in values:
            values["data"] = _name_datasets(values["data"], group.data_name)
        candidates = [name for name in values if name in only or not only]
        differing = [name for name in candidates if values[name].nunique() > 1]
        specified = set().union(*group.specified)
        method_specific = specified - common - Config.model_fields.keys()
        shown = [name for name in differing if name.partition(".")[0] in specified]
        shown += [name for name in candidates if name in method_specific and name not in shown]
        for name in differing:
            if name not in shown and _count_distinct(values[[*shown, name]]) > _count_distinct(values[shown]):
                shown.append(name)
        descriptions[group.index] = [
            " ".join(f"{name}={row[name]}" for name in shown if row[name]) for _, row in values.iterrows()
        ]
    return descriptions


def append_suffixes(labels: pd.Series, *suffixes: pd.Series) -> pd.Series:
    """Return each of `labels`, followed in parentheses by its non-empty `suffixes`."""
    joined = (", ".join(filter(None, row)) for row in zip(*suffixes, strict=True))
    extended = [f"{label} ({suffix})" if suffix else label for label, suffix in zip(labels, joined, strict=True)]
    return pd.Series(extended, labels.index)


def _count_distinct(values: pd.DataFrame) -> int:
    return len(set(map(tuple, values.to_numpy())))


def _format_conditions(conditions: dict[str, Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in conditions.items()
    }


def _name_datasets(fingerprints: pd.Series, names: pd.Series) -> pd.Series:
    """Map each fingerprint to one name, with a prefix of the fingerprint where two data sets share a name."""
    first = names.groupby(fingerprints).first()
    return fingerprints.map(first.where(~first.duplicated(keep=False), first + "@" + first.index.str[:8]))
