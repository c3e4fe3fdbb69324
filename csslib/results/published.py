"""The results that come with the repository: ours in figures/measured, and the paper's in figures/quoted."""

import json
from pathlib import Path

import pandas as pd

from csslib.errors import UserError, describe_unknown_name
from csslib.results.records import Record


def measured(*studies: str, **filters: object) -> list[Record]:
    """Load the project's own records.

    Args:
        studies: File stems in figures/measured.
        filters: For a field of the records, the value or the list of values to keep.

    Example:
        >>> measured("leaderboard_underwater", seed=0, method=["mib", "plop"])
    """
    files = {file.stem: file for file in sorted((find_figures_directory() / "measured").glob("*.json"))}
    if missing := [study for study in studies if study not in files]:
        raise UserError(describe_unknown_name("file", missing[0], files))
    records = [record for study in studies for record in json.loads(files[study].read_bytes())["records"]]
    allowed = {name: value if isinstance(value, list) else [value] for name, value in filters.items()}
    return [record for record in records if all(record.get(name) in values for name, values in allowed.items())]


def quoted(number: int) -> pd.DataFrame:
    """Return the paper's Table `number`, 1 to 6, as printed there. These are not our measurements."""
    cells = pd.read_csv(find_figures_directory() / "quoted" / "paper_tables.csv", comment="#")
    protocols = {
        name: rows.set_index("row")[["old", "new", "all"]].dropna(axis=1, how="all")
        for name, rows in cells.query(f"table == {int(number)}").groupby("protocol", sort=False)
    }
    return pd.concat(protocols, axis=1).rename_axis(f"quoted: Table {number}")


def as_printed(number: int) -> pd.DataFrame:
    """Return `quoted(number)` as strings, with a dash where the paper has no value."""
    return quoted(number).map(lambda value: "–" if pd.isna(value) else f"{value:.2f}")


def find_figures_directory() -> Path:
    """Return the `figures` directory: the copy in an installed wheel, or else the repository's."""
    packaged = Path(__file__).with_name("figures")
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / "figures"
