"""Class names, ids and colors, from an option or from the files that labeling tools and spreadsheets write."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from csslib.data.dataset import IGNORE, MAX_CLASSES, normalize_name
from csslib.errors import UserError
from csslib.readers.files import (
    MAX_NESTING,
    TOO_DEEP,
    InvalidFileError,
    JsonObject,
    is_hidden,
    list_directory,
    read_json,
    read_lines,
    read_text,
)

type ClassNames = Sequence[str] | Mapping[int, str] | str | Path
type Row = dict[str, str]  # "name", and "id" and "color" where they are given

MAX_ID = 65535
MAX_TABLE_BYTES = 1_000_000  # of a text or YAML class file
MAX_TABLE_VALUES = 50_000  # cells, or nodes with YAML's aliases expanded
MAX_CELL_LENGTH = 256
TOO_MANY_VALUES = f"holds more than the limit of {MAX_TABLE_VALUES:,} values"
ROW_SYNTAX = "write every line as `name`, as `id,name` or as `name,r,g,b`"
DOCUMENT_SYNTAX = 'write them as ["background", "cat"] or as {"1": "cat"}'

YAML_SUFFIXES = (".yaml", ".yml")
SUPERVISELY_ID_TABLE = "obj_class_to_machine_color.json"
SUPERVISELY_COLOR_TABLE = "obj_class_to_semantic_color.json"
_TABLE_STEM = r"(_?classes|class_?names|class_dict|label_?map|label_colou?rs|colou?rs|labels)"
TEXT_TABLE_NAME = re.compile(rf"{_TABLE_STEM}\.(txt|csv|tsv)", re.IGNORECASE)
TOOL_TABLE_NAME = re.compile(
    rf"(?!labels|colo){_TABLE_STEM}\.(json|ya?ml)|id2label\.json|\w+\.names|obj_class_to_(machine|semantic)_color\.json",
    re.IGNORECASE,
)
LIST_KEYS = ("names", "classes", "categories", "labels", "class_names", "id2label", "label2id")
FIELD_KEYS = {"id": ("id", "value", "index"), "name": ("name", "title", "label"), "color": ("color", "colour", "rgb")}
ID_HEADING = r"(class|label|pixel)? ?(id|idx|index|value)"
NAME_HEADING = r"(class|label|category) ?(names?)?|names?|classes|labels"
COLOR_HEADING = r"r|g|b|red|green|blue|rgb|hex|colou?r ?(rgb|hex)?"
_ID = r"(?P<id>-?\d+)(?:\.0*)?"
_NAME = r"(?P<name>[^\t]*[^\s,;:=])"
_SEPARATOR = r"(?:\t|[\s,;:=]+)"
_CHANNEL = r"\d{1,3}(?:\.0*)?"
_COLOR = rf"(?P<color>[(\[]?{_CHANNEL}[\s,]+{_CHANNEL}[\s,]+{_CHANNEL}[)\]]?|#[0-9a-fA-F]{{6}})"
ROW_PATTERNS = [  # the first that matches every row is used
    re.compile(_SEPARATOR.join(parts) + ":*")
    for parts in [
        (_ID, _COLOR, _NAME),
        (_ID, _NAME, _COLOR),
        (_COLOR, _NAME),
        (_NAME, _COLOR + r"(?::.*)?"),  # CVAT appends parts and actions
        (_ID, _NAME),
        (_NAME, _ID),
    ]
]


@dataclass(frozen=True)
class ClassTable:
    """Class names by id."""

    names: dict[int, str]
    colors: dict[int, int] = field(default_factory=dict)  # 0xRRGGBB: id
    has_ids: bool = True  # False if the ids are indices in a list
    value_map: dict[int, int] = field(default_factory=dict)  # stored mask value: id or IGNORE


def build_class_table(class_names: ClassNames) -> ClassTable:
    """Build a class table.

    Args:
        class_names: The path of a class file, names by id, or a list of names. A list may interleave ids or colors,
            as in ["1", "meadow", "2", "pond"].

    Returns:
        The table, with unique names, ids and colors.
    """
    if isinstance(class_names, str | Path):
        return _read_table(Path(class_names).expanduser())
    if isinstance(class_names, Mapping):
        return _build_table([{"id": str(id_), "name": str(name)} for id_, name in class_names.items()], "class_names")
    items = [str(item).strip() for item in class_names]
    _validate_cells(items, "class_names")
    return _build_table(_parse_inline_rows(items) or [{"name": item} for item in items], "class_names")


def find_table_files(directories: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return the class files in `directories`: the text ones, and those in a tool's own format."""
    files = [path for directory in directories for path in list_directory(directory) if not is_hidden(path)]
    return (
        [path for path in files if TEXT_TABLE_NAME.fullmatch(path.name)],
        [path for path in files if TOOL_TABLE_NAME.fullmatch(path.name) or is_dataset_yaml(path) or _is_nnunet(path)],
    )


def is_dataset_yaml(path: Path) -> bool:
    """Return whether `path` is a YAML file with the top-level key `names`, as Ultralytics writes."""
    return path.suffix.lower() in YAML_SUFFIXES and _search_file(path, rb"(^|[\r\n])[^\w #\r\n]*names\W{0,9}:")


def _is_nnunet(path: Path) -> bool:
    return path.name.lower() == "dataset.json" and _search_file(path, rb'"(channel_names|modality)"')


def _search_file(path: Path, pattern: bytes) -> bool:
    if is_hidden(path) or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(re.search(pattern, file.read(MAX_TABLE_BYTES)))


def normalize_class_name(name: str) -> str:
    """Return the `normalize_name` of `name`, with whitespace collapsed and `_background_` as `background`."""
    key = normalize_name(" ".join(name.split()))
    return "background" if key.strip("_") == "background" else key


def parse_color(text: str) -> int | None:
    """Return `text` as 0xRRGGBB, or None if it is not a color."""
    return _parse_color(text.strip(), "ignore") if re.fullmatch(_COLOR, text.strip()) else None


def parse_integer(value: object) -> int | None:
    """Return `value` as an integer of up to 18 digits, such as "7" or 7.0; or None if it is not one."""
    match = re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(value).strip())
    return int(match[1]) if match else None


def read_yaml(path: Path) -> Any:
    """Parse the YAML file at `path`, with every scalar as text, so that a class may be called "no" or "on"."""
    import yaml

    text = read_text(path, MAX_TABLE_BYTES)
    depth = 0
    try:
        for count, event in enumerate(yaml.parse(text, yaml.CBaseLoader)):  # unlike loading, parsing does not recurse
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING or count > MAX_TABLE_VALUES:
                raise InvalidFileError(path, TOO_DEEP if depth > MAX_NESTING else TOO_MANY_VALUES)
        document = yaml.load(text, yaml.CBaseLoader)
    except yaml.YAMLError as error:
        message = " ".join(str(error).split())  # libyaml looks ahead, and may reach its own nesting limit first
        raise InvalidFileError(path, TOO_DEEP if "nesting depth" in message else f"not valid YAML: {message}") from None
    _validate_tree(document, path)
    return document


def _validate_tree(document: object, path: Path) -> None:
    """Enforce the limits on nesting, values and text. An alias counts each time that it occurs."""
    level = [document]
    value_count = 0
    character_count = 0
    for _ in range(MAX_NESTING + 1):
        children: list[object] = []
        for node in level:
            if isinstance(node, dict | list):
                children += node.values() if isinstance(node, dict) else node
            texts = node if isinstance(node, dict) else [node]
            character_count += sum(len(text) for text in texts if isinstance(text, str))
            if value_count + len(children) > MAX_TABLE_VALUES:
                raise InvalidFileError(path, TOO_MANY_VALUES)
        if character_count > MAX_TABLE_BYTES:
            raise InvalidFileError(path, f"holds more than the limit of {MAX_TABLE_BYTES:,} characters")
        if not children:
            return
        value_count += len(children)
        level = children
    raise InvalidFileError(path, TOO_DEEP)


def _validate_cells(cells: Sequence[str], source: object) -> None:
    if len(cells) > MAX_TABLE_VALUES:
        raise InvalidFileError(source, TOO_MANY_VALUES)
    if len(longest := max(cells, key=len, default="")) > MAX_CELL_LENGTH:
        raise InvalidFileError(source, f"{longest[:20]!r}... is longer than the limit of {MAX_CELL_LENGTH} characters")


def _parse_inline_rows(items: list[str]) -> list[Row] | None:
    """Return the rows of a class file that was typed on one line, or None for a plain list of names."""
    if all(matches := [re.fullmatch(rf"{_ID}\s*[:=]\s*{_NAME}", item) for item in items]):
        return [match.groupdict() for match in matches if match]
    known = set(items)
    for width in (2, 4, 5):
        lines = ["\t".join(items[start : start + width]) for start in range(0, len(items), width)]
        for pattern in ROW_PATTERNS if len(items) % width == 0 else ():
            rows = [match.groupdict() for line in lines if (match := pattern.fullmatch(line))]
            names = [row["name"] for row in rows if row["name"] in known and not re.fullmatch(_ID, row["name"])]
            if len(names) == len(lines) and set(map(normalize_class_name, names)) != {"background"}:
                return rows
    return None


def _read_table(path: Path) -> ClassTable:
    if path.suffix.lower() in (".json", *YAML_SUFFIXES):
        return _read_document_table(path)
    if path.suffix.lower() in (".xml", ".xlsx"):
        raise InvalidFileError(path, f"a class file is plain text, CSV, JSON or YAML; {ROW_SYNTAX}")
    cells = _select_columns(_read_cells(path))
    _validate_cells([cell for row in cells for cell in row], path)
    lines = ["\t".join(filter(None, row)) for row in cells]
    _validate_class_count(len(lines) - ("__ignore__" in "".join(lines)), path)
    for pattern in ROW_PATTERNS:
        rows = [match.groupdict() for line in lines if (match := pattern.fullmatch(line))]
        is_numbered_name = pattern is ROW_PATTERNS[-1] and len({row["name"] for row in rows}) < len(rows)  # "type 1"
        if len(rows) == len(lines) and not is_numbered_name:
            return _build_table(rows, path)
    if re.fullmatch(ID_HEADING, lines[0].lower().replace("_", " ")) and all(map(str.isdecimal, lines[1:] or [""])):
        raise InvalidFileError(path, f"has a column of ids and none of names; {ROW_SYNTAX}")
    if len(lines) == 1:  # all the names in one row
        lines = lines[0].split("\t")
    has_columns = any("\t" in line for line in lines)
    patterns = ROW_PATTERNS if has_columns else ROW_PATTERNS[:-1]
    unmatched = min(([line for line in lines if not pattern.fullmatch(line)] for pattern in patterns), key=len)
    if has_columns or len(unmatched) < len(lines) / 2:  # a table with a malformed row, not a list of names
        example = (unmatched or lines)[0].replace("\t", ",")
        raise InvalidFileError(path, f"cannot read {example!r}; {ROW_SYNTAX}")
    return _build_table([{"name": line} for line in lines], path)


def _read_cells(path: Path) -> list[list[str]]:
    """Split at the separator that most lines hold, so that a list of names may have a few commas."""
    lines = read_lines(path, MAX_TABLE_BYTES)
    separator = next((mark for mark in "\t;|," if sum(mark in line for line in lines) > len(lines) / 2), "\t")
    if len(lines) > MAX_TABLE_VALUES or sum(line.count(separator) for line in lines) > MAX_TABLE_VALUES:
        raise InvalidFileError(path, TOO_MANY_VALUES)
    try:
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InvalidFileError(path, f"{error}; {ROW_SYNTAX}") from error
    return [cells for row in rows if any(cells := list(map(_normalize_cell, row)))]


def _normalize_cell(cell: str) -> str:
    """Spreadsheets also write 128 as 128,0 and as 1.28E+02."""
    cell = cell.strip().replace("\n", " ")
    return f"{float(cell.replace(',', '.')):g}" if re.fullmatch(r"\d+,0+|\d([.,]\d+)?[eE]\+\d+", cell) else cell


def _select_columns(rows: list[list[str]]) -> list[list[str]]:
    """If a row holds headings, return the id, name and color cells of the rows under it."""
    for index, row in enumerate(rows):
        words = [cell.lower().replace("_", " ") for cell in row]
        ids, names, colors = (
            [column for column, word in enumerate(words) if re.fullmatch(heading, word)]
            for heading in (ID_HEADING, NAME_HEADING, COLOR_HEADING)
        )
        if names and (ids or colors or index == 0 and len(row) == 1 and words[0] != "label"):
            names.sort(key=lambda column: "name" not in words[column])
            colors.sort(key=lambda column: "rgb".find(words[column][0]))
            columns = ids[:1] + names[:1] + colors
            return [[body[i] for i in columns if i < len(body)] for body in rows[index + 1 :] if body != row]
    return rows


def _read_document_table(path: Path) -> ClassTable:
    document = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path)
    is_supervisely = path.name in (SUPERVISELY_ID_TABLE, SUPERVISELY_COLOR_TABLE)
    classes = document
    if isinstance(document, dict) and not is_supervisely:
        classes = next((document[key] for key in LIST_KEYS if isinstance(document.get(key), list | dict)), document)
    _validate_tree(classes, path)
    if isinstance(classes, list):
        items = [_parse_fields(value, "name") for value in classes]
    elif isinstance(classes, dict) and all(re.fullmatch(_ID, key.strip()) for key in classes):
        items = [{"id": key} | _parse_fields(value, "name") for key, value in classes.items()]
    elif isinstance(classes, dict):
        items = [
            {"name": name} | _parse_fields(value, "id" if re.fullmatch(_ID, str(value).strip()) else "color")
            for name, value in classes.items()
        ]
    else:
        items = [{}]
    if not all(isinstance(item.get("name"), str | int) and item.keys() == items[0].keys() for item in items):
        raise InvalidFileError(path, f"holds no list of classes that each have a name; {DOCUMENT_SYNTAX}")
    if is_supervisely:
        items = _convert_supervisely(items)
    omitted = "id" if path.name == "meta.json" else None  # Supervisely's database ids
    rows = [{key: _format_value(value) for key, value in item.items() if key != omitted} for item in items]
    table = _build_table(rows, path)
    if classes is not document and (mapping := document.get("label_mapping")):
        return replace(table, has_ids=True, value_map=_parse_label_mapping(mapping, path))
    if _is_nnunet(path) and (ignored := [id_ for id_, name in table.names.items() if name == "ignore"]):
        names = {id_: name for id_, name in table.names.items() if id_ not in ignored}
        return ClassTable(names, value_map=dict.fromkeys(ignored, IGNORE))
    return table


def _parse_fields(value: object, default_field: str) -> JsonObject:
    if not isinstance(value, dict):
        return {default_field: value}
    return {name: value[key] for name, keys in FIELD_KEYS.items() for key in reversed(keys) if key in value}


def _format_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()


def _convert_supervisely(items: list[JsonObject]) -> list[JsonObject]:
    """Its machine masks hold each id as a gray color. All its masks leave the background black."""
    colors = [item.get("color") for item in items]
    if all(isinstance(color, list) and color and color.count(color[0]) == len(color) for color in colors):
        return [{"name": item["name"], "id": item["color"][0]} for item in items]
    return items if "id" in items[0] else [{"name": "background", "color": "0,0,0"}, *items]


def _parse_label_mapping(mapping: object, path: Path) -> dict[int, int]:
    """Parse Ultralytics' `label_mapping`, in which null, 255 and ignore_label all mean ignored."""
    value_map = {}
    for source, target in mapping.items() if isinstance(mapping, dict) else [(None, None)]:
        value = parse_integer(source)
        is_ignored = str(target).strip().lower() in ("ignore_label", "255", "", "~", "null", "none")
        class_id = IGNORE if is_ignored else parse_integer(target)
        if value is None or class_id is None:
            raise InvalidFileError(path, "label_mapping must map each stored value to a class id or to ignore_label")
        value_map[value] = class_id
    return value_map


def _validate_class_count(count: int, source: object) -> None:
    if not 0 < count <= MAX_CLASSES:
        raise UserError(f"{source} names {count:,} classes; the limits are 1 and {MAX_CLASSES:,}.")


def _build_table(rows: list[Row], source: object) -> ClassTable:
    rows = [row for row in rows if row["name"] != "__ignore__"]  # labelme's id -1
    _validate_class_count(len(rows), source)
    _validate_cells([cell for row in rows for cell in row.values()], source)
    table = ClassTable({}, has_ids="id" in rows[0])
    keys = set()
    for index, row in enumerate(rows):
        name = unicodedata.normalize("NFC", " ".join(row["name"].split()))
        name = "background" if normalize_class_name(name) == "background" else name
        id_text = row.get("id", str(index))
        class_id = parse_integer(id_text)
        if not name or re.search(r"[\x00-\x1f]", name):
            raise InvalidFileError(source, f"class {id_text} has an empty or unprintable name, {name!r}")
        if class_id is None or not 0 <= class_id <= MAX_ID:
            raise InvalidFileError(source, f"the id of {name!r} is {id_text}; ids run from 0 to {MAX_ID}")
        if class_id in table.names or normalize_name(name) in keys:
            raise InvalidFileError(source, f"{name!r} (id {class_id}) repeats the name or the id of an earlier class")
        table.names[class_id] = name
        keys.add(normalize_name(name))
        if "color" in row and table.colors.setdefault(_parse_color(row["color"], source), class_id) != class_id:
            raise InvalidFileError(source, f"{name!r} repeats the color of an earlier class")
    return table


def _parse_color(text: str, source: object) -> int:
    if not re.fullmatch(_COLOR, text):
        raise InvalidFileError(source, f"{text!r} is not a color; write it as 128,0,0 or #800000")
    if text.startswith("#"):
        return int(text[1:], 16)
    channels = [int(number) for number in re.findall(r"(\d+)(?:\.0*)?", text)]
    if max(channels) > 255:
        raise InvalidFileError(source, f"{channels} is not a color; channels run from 0 to 255")
    return int.from_bytes(channels)
