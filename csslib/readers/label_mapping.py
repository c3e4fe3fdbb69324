"""Map the values stored in masks to classes, the background, or ignored pixels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from csslib.data.dataset import IGNORE, normalize_name
from csslib.errors import UserError
from csslib.readers import mask_encodings as encodings
from csslib.readers.class_tables import MAX_ID, ClassTable, normalize_class_name, parse_color, parse_integer
from csslib.readers.files import Diagnostics, format_items
from csslib.readers.masks import TRANSPARENT_VALUE
from csslib.readers.samples import Scan

type ClassOption = int | str | None  # an id, a class name, a keyword, or None to infer it; for `ignore`, also a color

BACKGROUND_NAMES = ("background", "bg")
UNLABELED_NAMES = ("void", "ignore", "ignored", "unlabelled", "unlabeled", "unpainted")
TRANSPARENT = "transparent"  # a keyword for `background` and `ignore`
NO_BACKGROUND = "No class is named background"
NAMING_ADVICE = "with class_names, or in a classes.txt in the data's directory (a name a line from id 0, or `id,name`)"


class LabelOptions(NamedTuple):
    """The user's options on the meaning of labels; docs/folders.md describes them."""

    background: ClassOption = None
    ignore: ClassOption = None
    masks_hold: str | None = None
    unannotated: str | None = None  # "background" or "ignore", if that option was the keyword `unannotated`
    allow_no_class: bool = False  # whether the masks may hold only a class named as the background, as strokes can


@dataclass(frozen=True)
class LabelMapping:
    """The classes of a data set, and how its mask values map to them."""

    classes: dict[int, str]
    background: int | None
    ignore: int | None
    colors: dict[int, int]  # 0xRRGGBB: id or IGNORE
    is_color_coded: bool  # whether palette and gray masks are read by color too
    transparent_id: int | None = None  # None if transparent pixels are read by their stored values

    def map_values(self, scan: Scan, diagnostics: Diagnostics) -> dict[int, int]:
        """Return the class id or IGNORE of each value of `scan`. Unknown values are problems in `diagnostics`."""
        if scan.transparent and self.transparent_id is not None:
            opaque = self.map_values(scan.drop_values(scan.transparent), diagnostics)
            return opaque | dict.fromkeys(scan.transparent, self.transparent_id)
        ids: Sequence[int | None]
        if scan.ids is None and set(self.colors.values()) <= {IGNORE}:
            diagnostics.add_problem(scan.pair.mask, "a color mask needs a class file with lines like `sky,0,0,255`")
            return {}
        if scan.ids is None or self.is_color_coded:
            ids = encodings.look_up_colors(scan, self.colors, self.ignore)
        else:
            ids = [IGNORE if self.colors.get(c) == IGNORE else i for i, c in zip(scan.ids, scan.colors, strict=True)]
        ignored = (self.ignore, IGNORE) if scan.pair.annotation or IGNORE in self.colors.values() else (self.ignore,)
        unknown = [i for i, id_ in enumerate(ids) if id_ is None or id_ not in self.classes and id_ not in ignored]
        for index in sorted(unknown, key=lambda index: -scan.counts[index])[:3]:
            detail = f"{scan.counts[index]:,} pixels"
            if len(unknown) > 3:
                detail += f"; {len(unknown)} unknown values in all: was it a JPEG, or smoothly resized?"
            diagnostics.add_problem(scan.pair.mask, self._describe_unknown(ids[index], scan.colors[index]), detail)
        return {value: id_ if id_ in self.classes else IGNORE for value, id_ in zip(scan.values, ids, strict=True)}

    def _describe_unknown(self, id_: int | None, color: int) -> str:
        if id_ is None:
            rgb = encodings.to_rgb(color)
            return f"the color {rgb} is not in the class table; add it, or give --ignore {','.join(map(str, rgb))}"
        cause = f"id {id_} has no class name; name it (lists start at id 0), or set ignore to {id_}"
        if id_ == len(self.classes) == max(self.classes) + 1 and self.background == 0:
            cause += "; if the masks are strokes, with 0 unpainted and the background as 1, set ignore to 0"
        if len(self.classes) <= 2:
            cause += "; if the masks number the objects of one class, give --masks-hold objects"
        return cause

    def describe_unknown_colors(self, scans: Sequence[Scan]) -> str:
        """Return a sentence that lists the colors of `scans` that have no class, or ""."""
        if self.transparent_id is not None:
            scans = [scan.drop_values(scan.transparent) for scan in scans]
        colored = [scan for scan in scans if scan.ids is None or self.is_color_coded]
        unmatched = [scan for scan in colored if None in encodings.look_up_colors(scan, self.colors, self.ignore)]
        colors = encodings.format_colors(unmatched, self.colors)
        return colors and f"The masks hold colors that no class has: {colors}."


def map_masks(
    table: ClassTable | None, scans: list[Scan], options: LabelOptions, diagnostics: Diagnostics
) -> tuple[LabelMapping, list[Scan]]:
    """Decode the encoding of mask files, and fit the class table to their values.

    Args:
        table: The class names. None is an error that lists the values to name.
        scans: The scans of all the masks.
        options: The user's options.
        diagnostics: Receives notes, and the errors of masks that cannot hold class ids.

    Returns:
        The mapping, and the scans of the usable masks, with their `ids` decoded.
    """
    if options.ignore is None or normalize_name(str(options.ignore)) != "none":
        scans = encodings.drop_nodata(scans, diagnostics)
    if table is None:
        raise _build_unnamed_error(scans)
    if options.masks_hold is None:
        scans = scans if table.colors else encodings.convert_gray_palettes(scans)
        scans = encodings.threshold_soft_masks(table, scans, diagnostics)
    if table.value_map:
        scans = [encodings.apply_value_map(scan, table.value_map) for scan in scans]
    elif options.masks_hold != "ids":
        table, scans = _merge_instances(table, scans, options, diagnostics)
    for scan in scans:
        if scan.error:
            diagnostics.add_problem(scan.pair.mask, scan.error)
    scans = _ignore_stray_values(table, [scan for scan in scans if not scan.error], options, diagnostics)
    return infer_label_mapping(table, scans, options, diagnostics), scans


def infer_label_mapping(
    table: ClassTable, scans: Sequence[Scan], options: LabelOptions, diagnostics: Diagnostics
) -> LabelMapping:
    """Fit `table` to the values of `scans` under `options`, and note each assumption in `diagnostics`."""
    is_keyword = TRANSPARENT not in map(normalize_name, table.names.values())
    is_background = is_keyword and normalize_name(str(options.background)) == TRANSPARENT
    is_ignored = is_keyword and normalize_name(str(options.ignore)) == TRANSPARENT
    with_transparency = [scan for scan in scans if scan.transparent]
    if not (is_background or is_ignored or any(TRANSPARENT_VALUE in scan.transparent for scan in with_transparency)):
        trial = Diagnostics()
        mapping = _fit_table(table, scans, options, trial)
        if all(_fits_stored_values(mapping, scan) for scan in with_transparency):
            diagnostics.notes += trial.notes
            return mapping
    options = options._replace(
        background=None if is_background else options.background, ignore=None if is_ignored else options.ignore
    )
    mapping = _fit_table(table, [scan.drop_values(scan.transparent) for scan in scans], options, diagnostics)
    if is_background:
        diagnostics.notes = [note for note in diagnostics.notes if not note.startswith(NO_BACKGROUND)]
        background = max(mapping.classes) + 1 if mapping.background is None else mapping.background
        classes = mapping.classes | {background: mapping.classes.get(background, "background")}
        return replace(mapping, classes=classes, background=background, transparent_id=background)
    mapping = replace(mapping, transparent_id=IGNORE)
    trial = Diagnostics()
    has_background = any(mapping.background in mapping.map_values(scan, trial).values() for scan in with_transparency)
    if not (is_ignored or has_background or trial.problems):
        raise UserError(
            f"The meaning of transparent pixels is ambiguous in masks such as {with_transparency[0].pair.mask}: no "
            "background is painted beside them. If the masks are strokes, and the rest is unknown, give --ignore "
            "transparent. If they cover every object entirely, give --background transparent."
        )
    return mapping


def _build_unnamed_error(scans: Sequence[Scan]) -> UserError:
    if any(scan.ids is None for scan in scans):
        advice = "give each a line like `sky,0,0,255` in a classes.txt in the data's directory"
        colors = encodings.format_colors(scans)
        return UserError(f"No class names were found. The masks hold the colors {colors}: {advice}.")
    ids = format_items(sorted(encodings.collect_ids(scans)), 30)
    return UserError(f"No class names were found. The masks hold ids {ids}: name the classes {NAMING_ADVICE}.")


def _merge_instances(
    table: ClassTable, scans: list[Scan], options: LabelOptions, diagnostics: Diagnostics
) -> tuple[ClassTable, list[Scan]]:
    """If the masks number the objects of one class, map every number to that class."""
    background_key = normalize_class_name(str(options.background))
    keys = {id_: normalize_class_name(name) for id_, name in table.names.items()}
    foreground = [id_ for id_, key in keys.items() if key not in (*BACKGROUND_NAMES, *UNLABELED_NAMES, background_key)]
    ignore = options.ignore if isinstance(options.ignore, int) else None
    if options.ignore is None and 254 not in encodings.collect_ids(scans):
        ignore = 255
    if options.masks_hold != "objects":
        if len(foreground) != 1 or table.colors or not encodings.are_instance_masks(scans, ignore):
            return table, scans
    elif len(foreground) != 1:
        raise UserError("Numbered objects are all of one class. Name just that one, as in --class-names cell.")
    name = table.names[foreground[0]]
    class_id = foreground[0] or 1
    background_name = next((table.names[id_] for id_, key in keys.items() if key == background_key), "background")
    diagnostics.add_note(f"The masks number objects (instances), so all that is not 0 is read as {name!r}.")
    merged = [encodings.merge_instances(scan, class_id, ignore) for scan in scans]
    return ClassTable({0: background_name, class_id: name}), merged


def _ignore_stray_values(
    table: ClassTable, scans: list[Scan], options: LabelOptions, diagnostics: Diagnostics
) -> list[Scan]:
    """Drop rare unnamed values, unless a class would be lost with them: a list may name values in order."""

    def count_classes(candidates: list[Scan]) -> int:
        trial = Diagnostics()
        try:
            mapping = infer_label_mapping(table, candidates, options, trial)
        except UserError:
            return -1
        class_ids = {class_id for scan in candidates for class_id in mapping.map_values(scan, trial).values()}
        return -1 if trial.problems else len(class_ids - {IGNORE})

    known_ids = {*table.names, 0, 255, parse_integer(options.ignore)}
    cleaned = encodings.drop_stray_values(scans, known_ids, {*table.colors, parse_color(str(options.ignore))})
    changes = [
        f"{after.pair.mask.name} ({sum(before.counts) - sum(after.counts)} pixels)"
        for before, after in zip(scans, cleaned, strict=True)
        if after is not before
    ]
    if not changes or count_classes(cleaned) < count_classes(scans):
        return scans
    diagnostics.add_note(f"A few pixels have values that are no class, and are ignored: {format_items(changes)}.")
    return cleaned


def _fits_stored_values(mapping: LabelMapping, scan: Scan) -> bool:
    """A full mask's palette often has a transparent background. Strokes have an opaque one too, or other ids."""
    trial = Diagnostics()
    class_ids = mapping.map_values(scan, trial)
    transparencies = {value in scan.transparent for value, id_ in class_ids.items() if id_ == mapping.background}
    return not trial.problems and len(transparencies) < 2


def _fit_table(
    table: ClassTable, scans: Sequence[Scan], options: LabelOptions, diagnostics: Diagnostics
) -> LabelMapping:
    background = options.background
    ignore = options.ignore
    present = encodings.collect_ids(scans)
    names = dict(table.names)
    colors = dict(table.colors)
    if isinstance(ignore, str) and (color := parse_color(ignore)) is not None:
        ignore = colors.get(color)
        colors.setdefault(color, IGNORE)
        present -= {id_ for scan in scans for id_, c in zip(scan.ids or (), scan.colors, strict=False) if c == color}
    if ordered := _assign_names_in_order(table, present, ignore):
        if isinstance(background, int) and background in names.keys() - ordered.keys():
            background = names[background]
        names = ordered
        listing = ", ".join(f"{id_} is {name!r}" for id_, name in names.items())
        diagnostics.add_note(f"The masks hold one value for each name, so they go together in order: {listing}.")
    background_id = _resolve_option("background", background, names)
    if background is None:
        background_id = next((id_ for id_, name in names.items() if normalize_name(name) in BACKGROUND_NAMES), None)
    if ordered and list(names) == [0, 255] and background_id == 255 != background:
        _validate_polarity(scans, names)
    ignore_id = _resolve_option("ignore", ignore, names)

    outline_id = 255 if present - {0, 255} else None  # VOC's, which color tables leave out
    is_by_id = options.masks_hold == "ids"
    is_color_coded = bool(table.colors) and not is_by_id and encodings.is_color_coded(scans, colors, outline_id)
    if not is_color_coded and not is_by_id:
        encodings.validate_palettes(scans, outline_id if ignore_id is None else ignore_id)
        if table.colors and any(scan.ids is not None for scan in scans):
            diagnostics.add_note("The masks do not have the class file's colors, so their ids are read as its ids.")
    white = max(present, default=0)
    is_binary = not is_color_coded and white in (1, 255) and present <= {0, white} and white not in names
    if is_binary and not table.value_map and (binary_names := _name_binary_masks(names, background_id, white)):
        has_no_background = background == "none" or background_id is None and len(names) == 2
        background_id = None if has_no_background else 0
        names = binary_names
        diagnostics.add_note(f"The masks hold only 0 and {white}, so {white} is read as {names[white]!r}.")

    is_zero_unnamed = normalize_name(names.get(0, "void")) in UNLABELED_NAMES
    if ignore is None and not is_color_coded and background_id and is_zero_unnamed and _get_zero_fraction(scans) > 0.5:
        ignore_id = 0
        diagnostics.add_note(
            f"The background has id {background_id}, so 0 is read as unpainted, as napari and ilastik save it."
        )
    elif ignore is None and normalize_name(names.get(255, "void")) in UNLABELED_NAMES:
        ignore_id = 255
        if not is_color_coded and not table.value_map and len(names) == 2:
            _validate_white_is_ignored(scans, names)
    names = {id_: name for id_, name in names.items() if id_ != ignore_id}
    if background is None and background_id not in names:
        background_id = 0 if 0 in present - names.keys() - {ignore_id} and not is_color_coded else None
        outcome = "id 0 is taken for it" if background_id == 0 else "every class is a foreground class"
        diagnostics.add_note(f"{NO_BACKGROUND}, so {outcome}. Set background if that is wrong.")
    if background_id is not None and background_id not in names:
        if background_id == ignore_id or "background" in names.values() or not 0 <= background_id <= MAX_ID:
            raise UserError(f"background cannot be {background_id}: that id is ignored, or is not among the classes.")
        names[background_id] = "background"
    is_background_only = options.allow_no_class and any(
        normalize_name(name) in BACKGROUND_NAMES for name in names.values()
    )
    if not names.keys() - {background_id} and not is_background_only:
        raise UserError(f"There is no class but the background and the ignored id. Name the classes {NAMING_ADVICE}.")
    for id_, name in names.items():
        if normalize_name(name) in UNLABELED_NAMES and id_ != background_id:
            diagnostics.add_note(
                f"{name!r} is trained on and scored. Set ignore to {id_} if it marks unlabeled pixels."
            )
    return LabelMapping(dict(sorted(names.items())), background_id, ignore_id, colors, is_color_coded)


def _resolve_option(option: str, value: ClassOption, names: dict[int, str]) -> int | None:
    """Return the id that the `value` of `option` denotes."""
    if not isinstance(value, str):
        return value
    key = normalize_name(value)
    if key == "none" or parse_integer(value) is not None:
        return parse_integer(value)
    ids = {normalize_name(name): id_ for id_, name in names.items()}
    if (id_ := ids.get(key, ids.get(key.strip("_")))) is None:
        raise UserError(f"{option} is {value!r}; give an id, 'none' or one of: {', '.join(names.values())}.")
    return id_


def _assign_names_in_order(table: ClassTable, present: set[int], ignore: ClassOption) -> dict[int, str] | None:
    """A plain list names the `present` values in order, if there is one for each and they cannot be ids from 0."""
    count = len(table.names)
    values = sorted(present - {parse_integer(ignore)})
    if ignore is None and len(values) > count:
        values = [value for value in values if value != 255]
    if table.has_ids or table.colors or count < 2 or len(values) != count or values[0] < 0:
        return None
    if values == list(range(1, count + 1)) or not any(0 < value < count for value in values):
        return dict(zip(values, table.names.values(), strict=True))
    return None


def _count_pixels(scans: Sequence[Scan]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for scan in scans:
        for id_, count in zip(scan.ids or (), scan.counts, strict=False):
            counts[id_] += count
    return counts


def _get_zero_fraction(scans: Sequence[Scan]) -> float:
    counts = _count_pixels(scans)
    return counts[0] / max(1, counts.total())


def _validate_polarity(scans: Sequence[Scan], names: dict[int, str]) -> None:
    """`crack,background` puts the class on black; but if nearly all is black, the names may be in no order."""
    if (fraction := _get_zero_fraction(scans)) > 0.75:
        raise UserError(
            f"{names[0]!r} could be black or white: it is named first, but black fills {fraction:.0%} of "
            f"the masks. For white, give --class-names '0,{names[255]},255,{names[0]}'; "
            f"for black, --class-names '0,{names[0]},255,{names[255]}'."
        )


def _name_binary_masks(names: dict[int, str], background: int | None, white: int) -> dict[int, str] | None:
    """In masks of only 0 and `white`, `white` is the one class, and never the ignored id."""
    foreground = [name for id_, name in names.items() if id_ != background or len(names) == 1 and name != "background"]
    if len(foreground) == 1:
        others = set(names.values()) - set(foreground)
        return {0: others.pop() if others else "background", white: foreground[0]}
    if white == 255 and sorted(names) == [0, 1]:
        return {0: names[0], white: names[1]}
    if white == 255:
        raise UserError(
            f"The masks hold only 0 and 255, but {len(foreground)} classes are named. Name just the class that 255 "
            f"stands for, {NAMING_ADVICE}: for example `255,crack`."
        )
    return None


def _validate_white_is_ignored(scans: Sequence[Scan], names: dict[int, str]) -> None:
    """With one class, 255 is probably that class if the class's own id never occurs with it, or only as strays."""
    with_white = [scan for scan in scans if 255 in (scan.ids or ())]
    if with_white and all(set(scan.ids or ()) <= {0, 255} for scan in with_white):
        raise UserError(
            f"{len(with_white):,} masks, such as {with_white[0].pair.mask}, hold only 0 and 255, while others give the "
            "class another id. Use one id in all of them, or set ignore to 255 if it marks unlabeled pixels."
        )
    class_id = max(names)
    counts = _count_pixels(scans)
    if counts[0] > counts[255] > 20 * counts[class_id] > 0 and all(
        encodings.is_stray_count(_count_pixels([scan])[class_id], scan) for scan in scans
    ):
        raise UserError(
            f"The masks hold {counts[255]:,} pixels of 255, and only {counts[class_id]:,} of id {class_id}, "
            f"{names[class_id]!r}. If 255 is that class, give --class-names '0,{names[min(names)]},255,"
            f"{names[class_id]}'. If it marks unlabeled pixels, give --ignore 255."
        )
