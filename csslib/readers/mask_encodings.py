"""Masks whose values are not plain class ids: palettes, soft edges, instance numbers, no-data and stray values."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from csslib.data.dataset import IGNORE
from csslib.errors import UserError
from csslib.readers.class_tables import ClassTable
from csslib.readers.files import Diagnostics, format_items
from csslib.readers.masks import GRAY, WHITE, to_gray_levels, to_value_array
from csslib.readers.samples import Scan, load_mask

MIN_INSTANCES = 4  # in some mask, for values to be taken as instance numbers
MIN_CONSTANT_INSTANCES = 8  # the same, if every mask has equally many
MAX_STRAY_PIXELS = 256  # in one mask
MAX_STRAY_FRACTION = 0.005  # of one mask


def collect_ids(scans: Iterable[Scan]) -> set[int]:
    """Return the ids that occur in `scans`."""
    return {id_ for scan in scans for id_ in scan.ids or ()}


def to_rgb(color: int) -> tuple[int, ...]:
    """Return the red, green and blue of `color`, which is 0xRRGGBB."""
    return tuple((color % 2**24).to_bytes(3))


def format_colors(scans: Iterable[Scan], excluded: Iterable[int] = ()) -> str:
    """List the colors of `scans` other than `excluded`, the most frequent first."""
    counts: Counter[int] = Counter()
    for scan in scans:
        counts.update(dict(zip(scan.colors, scan.counts, strict=True)))
    for color in excluded:
        del counts[color]
    return format_items((to_rgb(color) for color, _ in counts.most_common()), 20)


def look_up_colors(scan: Scan, colors: dict[int, int], ignore: int | None) -> list[int | None]:
    """Return the id in `colors` of each color of `scan`, or None. The palette index `ignore` needs no color."""
    ids = [colors.get(color) for color in scan.colors]
    if ignore and scan.ids == scan.values and ignore in scan.values and ids[scan.values.index(ignore)] is None:
        ids[scan.values.index(ignore)] = ignore
    return ids


def is_color_coded(scans: Sequence[Scan], colors: dict[int, int], ignore: int | None) -> bool:
    """Return whether most `scans` have only `colors` and `ignore`, or a palette has one of them at another index."""
    match_count = sum(scan.ids is None or None not in look_up_colors(scan, colors, ignore) for scan in scans)
    entries = _iterate_palette_entries(scans, ignore)
    is_reordered = any(color and colors.get(color, index) not in (index, IGNORE) for _, index, color in entries)
    return match_count > len(scans) / 2 or is_reordered


def convert_gray_palettes(scans: list[Scan]) -> list[Scan]:
    """Read `scans` by gray level if their palettes differ and are all gray, as after a PNG optimizer."""
    entries = _iterate_palette_entries(scans, None)
    if not _find_palette_conflict(scans, None) or any(color % GRAY for _, _, color in entries):
        return scans
    return [
        replace(scan, ids=to_gray_levels(scan.colors), is_palette=False)
        if scan.is_palette and not scan.is_prediction
        else scan
        for scan in scans
    ]


def validate_palettes(scans: Sequence[Scan], ignore: int | None) -> None:
    """Raise if an index other than `ignore` has different colors in two of `scans`: it is then no class id."""
    if conflict := _find_palette_conflict(scans, ignore):
        raise UserError(
            f"The masks' palettes differ, so an index may not be a class: {conflict}. Give each class its color in the "
            f"class file, with lines like `sky,0,0,255`; the masks hold {format_colors(scans)}. "
            "If the indices are the class ids all the same, give --masks-hold ids."
        )


def _iterate_palette_entries(scans: Iterable[Scan], ignore: int | None) -> Iterator[tuple[Scan, int, int]]:
    """Yield the indices in use, with their colors. Predictions are skipped: their indices are always class ids."""
    for scan in scans:
        if scan.is_palette and not scan.is_prediction:
            yield from ((scan, i, color) for i, color in zip(scan.values, scan.colors, strict=True) if i != ignore)


def _find_palette_conflict(scans: Sequence[Scan], ignore: int | None) -> str | None:
    seen: dict[int, tuple[int, Scan]] = {}
    for scan, index, color in _iterate_palette_entries(scans, ignore):
        first_color, first = seen.setdefault(index, (color, scan))
        if color != first_color:
            return (
                f"index {index} has the color {to_rgb(first_color)} in {first.pair.mask.name}, "
                f"and {to_rgb(color)} in {scan.pair.mask.name}"
            )
    return None


def drop_nodata(scans: list[Scan], diagnostics: Diagnostics) -> list[Scan]:
    """Return `scans` without their GeoTIFF no-data values, and note it in `diagnostics`."""
    if names := [scan.pair.mask.name for scan in scans if scan.nodata in scan.values]:
        diagnostics.add_note(
            f"Pixels with a mask's no-data value are ignored, in {format_items(names, 3)}. "
            "If that value is a class or the background, give --ignore none."
        )
    return [scan if scan.nodata is None else scan.drop_values([scan.nodata]) for scan in scans]


def apply_value_map(scan: Scan, value_map: dict[int, int]) -> Scan:
    """Return `scan` with its ids translated by `value_map`. An id that is not in it is unchanged."""
    if scan.ids is None:
        return scan
    ids = [value_map.get(id_, id_) for id_ in scan.ids]
    ignored = [value for value, id_ in zip(scan.values, ids, strict=True) if id_ == IGNORE]
    return replace(scan, ids=ids, is_palette=False).drop_values(ignored)


def threshold_soft_masks(table: ClassTable, scans: list[Scan], diagnostics: Diagnostics) -> list[Scan]:
    """Threshold `scans` at 128 if `table` has one class and they are black and white with blurred edges."""
    present = collect_ids(scans)
    is_blurred = any(scan.is_jpeg for scan in scans) or sum(32 <= id_ < 255 for id_ in present) > 1
    has_white = max(present, default=0) >= 224 and not any(scan.ids == [0, 1] and not scan.is_jpeg for scan in scans)
    if len(table.names) > 2 or not (is_blurred and has_white and all(scan.is_black_and_white for scan in scans)):
        return scans
    diagnostics.add_note("The masks are black and white with soft edges, as from JPEG or resizing: thresholded at 128.")

    def threshold_scan(scan: Scan) -> Scan:
        is_white = [id_ >= 128 for id_ in scan.ids or ()]
        ids = [255 * flag for flag in is_white]
        return replace(scan, ids=ids, colors=[WHITE * flag for flag in is_white], error="", is_palette=False)

    return list(map(threshold_scan, scans))


def merge_instances(scan: Scan, class_id: int, ignore: int | None) -> Scan:
    """Return `scan` with every id but 0 and `ignore` replaced by `class_id`."""
    if scan.is_jpeg:
        return scan
    ids = [id_ if id_ in (0, ignore) else class_id for id_ in scan.ids or scan.values]
    return replace(scan, ids=ids, error="", is_palette=False)


def are_instance_masks(scans: Sequence[Scan], ignore: int | None) -> bool:
    """Return whether the ids of `scans`, but 0 and `ignore`, are consecutive numbers of connected objects."""
    if any(scan.ids is None or scan.is_jpeg for scan in scans):
        return False
    numbered = [(scan, ids) for scan in scans if (ids := sorted(set(scan.ids or ()) - {0, ignore}))]
    counts = [len(ids) for _, ids in numbered]
    if max(counts, default=0) < MIN_INSTANCES:
        return False
    starts_at_one = sum(ids[-1] == len(ids) for _, ids in numbered) >= 0.9 * len(numbered)
    is_numbered_per_mask = starts_at_one and (len(set(counts)) > 1 or counts[0] >= MIN_CONSTANT_INSTANCES)
    distinct_count = len({id_ for _, ids in numbered for id_ in ids})
    is_numbered_globally = distinct_count > 255 or len(numbered) > 1 and distinct_count == sum(counts)
    if not (is_numbered_per_mask or is_numbered_globally):
        return False
    largest = sorted(numbered, key=lambda item: -len(item[1]))[:3]
    return bool(np.mean([is_connected for scan, _ in largest for is_connected in _check_connectivity(scan)]) >= 0.7)


def _check_connectivity(scan: Scan) -> list[bool]:
    """Return, for each value but the lowest, whether its pixels form one connected component."""
    from scipy import ndimage

    stored = to_value_array(load_mask(scan.pair))
    ranks = np.searchsorted(np.unique(stored), stored)
    boxes = enumerate(ndimage.find_objects(ranks), 1)
    return [ndimage.label(ranks[box] == rank, np.ones((3, 3)))[1] == 1 for rank, box in boxes]


def is_stray_count(count: int, scan: Scan) -> bool:
    """Return whether `count` pixels of `scan` are few enough to be an editing artifact."""
    return count <= MAX_STRAY_PIXELS and count <= MAX_STRAY_FRACTION * sum(scan.counts)


def drop_stray_values(scans: list[Scan], ids: Collection[int | None], colors: Collection[int | None]) -> list[Scan]:
    """Return `scans` without the values that are in neither `ids` nor `colors`, and are rare wherever they occur."""
    unknown = [
        {
            value: count
            for index, (value, count) in enumerate(zip(scan.values, scan.counts, strict=True))
            if not (scan.ids and scan.ids[index] in ids or scan.colors[index] in colors or value in scan.transparent)
        }
        for scan in scans
    ]
    frequent = {
        value
        for scan, counts in zip(scans, unknown, strict=True)
        for value, count in counts.items()
        if not is_stray_count(count, scan)
    }
    results = []
    for scan, counts in zip(scans, unknown, strict=True):
        strays = {value: count for value, count in counts.items() if value not in frequent}
        if strays and is_stray_count(sum(strays.values()), scan):
            scan = scan.drop_values(strays)
            if scan.ids is None:  # a gray mask saved as RGB may have had colored strays
                scan = replace(scan, ids=to_gray_levels(scan.colors))
        results.append(scan)
    return results
