"""The splits and mask directory that an Ultralytics data.yaml declares."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from csslib.readers.class_tables import is_dataset_yaml, read_yaml
from csslib.readers.files import JsonObject, list_directory, normalize_stem, read_lines
from csslib.readers.layouts import Layout


class DatasetYaml(NamedTuple):
    """A data.yaml and its content."""

    path: Path
    document: JsonObject

    @property
    def mask_directory(self) -> str | None:
        """Its `masks_dir`."""
        name = self.document.get("masks_dir")
        return name if name and isinstance(name, str) else None


def find_dataset_yaml(directories: Sequence[Path]) -> DatasetYaml | None:
    """Return the YAML file with `names` in `directories`, preferring one called data.yaml."""
    paths = [path for directory in directories for path in list_directory(directory) if is_dataset_yaml(path)]
    if not paths:
        return None
    path = min(paths, key=lambda path: path.stem != "data")
    document = read_yaml(path)
    return DatasetYaml(path, document) if isinstance(document, dict) else None


def apply_declared_splits(config: DatasetYaml, layout: Layout) -> None:
    """Reassign the pairs of `layout` to the splits that `config` lists, and drop those in neither train nor val."""
    splits = _read_splits(config, layout)

    def find_split(path: Path) -> str | None:
        keys = (normalize_stem(str(candidate)) for candidate in (path, *path.parents))
        return next((splits[key] for key in keys if key in splits), None)

    assigned = [(pair, find_split(pair.photo)) for pair in layout.pairs]
    train = [pair for pair, split in assigned if split == "train"]
    val = [pair for pair, split in assigned if split == "val"]
    if not train:
        return
    if "val" not in splits.values():  # the directory names still give a validation split
        val = [pair for pair in layout.val if find_split(pair.photo) is None]
    problems = layout.diagnostics.problems
    problems[:] = [item for item in problems if not isinstance(item.file, Path) or find_split(item.file) != "test"]
    if (train, val) != (layout.train, layout.val):
        layout.train = train
        layout.val = val
        skipped_count = len(assigned) - len(train) - len(val)
        skipped = f" {skipped_count:,} images in neither train nor val are not read." if skipped_count else ""
        layout.diagnostics.add_note(f"The splits are from {config.path.name}.{skipped}")


def _read_splits(config: DatasetYaml, layout: Layout) -> dict[str, str]:
    """Return the split of each listed image and directory; or none if a train or val entry does not exist."""
    base = config.path.parent
    splits: dict[str, str] = {}
    for split in ("train", "val", "test"):  # a path listed twice belongs to the first
        entries = config.document.get(split) or []
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            path = _resolve_path(entry, [base / str(config.document.get("path", "")), base], base)
            if path is None and split != "test" and entry not in ("null", "~"):
                layout.diagnostics.add_note(
                    f"{config.path.name} lists {entry}, which is missing: its splits are unused."
                )
                return {}
            paths = [path]
            if path and path.is_file() and path.suffix.lower() == ".txt":
                paths = [_resolve_path(line.strip(), [path.parent, base], base) for line in read_lines(path)]
            for listed in filter(None, paths):
                splits.setdefault(normalize_stem(str(listed)), split)
    return splits


def _resolve_path(entry: str, bases: list[Path], root: Path) -> Path | None:
    """`entry` may come from another machine, so find its longest trailing part that exists in `bases` under `root`."""
    parts = [part for part in PurePosixPath(entry.replace("\\", "/")).parts if part not in ("/", "..")]
    candidates = (base.joinpath(*parts[start:]) for start in range(len(parts) or 1) for base in bases)
    return next((path for path in candidates if _is_inside(path, root)), None)


def _is_inside(path: Path, root: Path) -> bool:
    try:
        return ".." not in path.parts and path.is_relative_to(root) and path.exists()
    except OSError:  # such as a name that is too long
        return False
