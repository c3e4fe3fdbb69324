"""Tables from any set of runs, and the measured and quoted results that come with the repository."""

from csslib.results.published import as_printed, measured, quoted
from csslib.results.ranking import leaderboard, seed_spread, verdict
from csslib.results.records import Source, as_frame, load_records
from csslib.results.tables import save, table, to_csv, to_latex, to_markdown

__all__ = [
    "Source",
    "as_frame",
    "as_printed",
    "leaderboard",
    "load_records",
    "measured",
    "quoted",
    "save",
    "seed_spread",
    "table",
    "to_csv",
    "to_latex",
    "to_markdown",
    "verdict",
]
