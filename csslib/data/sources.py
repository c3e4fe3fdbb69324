"""Open a built-in data set by name, or a labeled directory by path."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from csslib.data.dataset import Dataset
from csslib.data.shapes import build_shapes_dataset
from csslib.errors import UserError
from csslib.readers.benchmarks import DOWNLOADS, fetch_archive
from csslib.readers.directory import open_directory

BUILT_IN = ("shapes", "underwater", *DOWNLOADS)
UNDERWATER = Path(__file__).parent / "underwater"
UNDERWATER_CREDIT = "Images and labels: SUIM (Islam et al., IROS 2020), MIT license."


def open_dataset(data: str | Path, *, allow_no_class: bool = False, **options: Any) -> Dataset:
    """Open a data set, and raise one UserError that lists every invalid file.

    Args:
        data: One of the strings in `BUILT_IN`, or a directory. A `Path` is always a directory.
        allow_no_class: Accept a directory in which no training mask holds a class.
        options: The keyword arguments of `open_directory`.

    Returns:
        The data set, with its training and validation samples.

    Example:
        >>> open_dataset("camvid", class_names=["sky", "road"], ignore=11)  # doctest: +SKIP
    """
    if data in ("shapes", "underwater"):
        if names := [name for name, value in options.items() if value is not None]:
            raise UserError(f"Leave out {' and '.join(names)}: such options are for directories, not for {data}.")
        if data == "shapes":
            return build_shapes_dataset()
        return replace(open_directory(UNDERWATER), kind="underwater", notes=(UNDERWATER_CREDIT,))
    path = [fetch_archive(archive) for archive in DOWNLOADS[data]][0] if data in DOWNLOADS else Path(data)
    return open_directory(path, allow_no_class=allow_no_class, **options)
