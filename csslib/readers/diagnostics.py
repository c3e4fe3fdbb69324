"""Notes on a directory that was read: what was assumed, and what its owner should verify."""

from collections.abc import Iterator, Sequence

from csslib.readers.files import format_items
from csslib.readers.label_mapping import TRANSPARENT, LabelMapping
from csslib.readers.samples import Bands, FileSample, Scan

SPARSE_BACKGROUND_FRACTION = 0.9  # masks with more background than this may be strokes


def describe_holdout(train: Sequence[FileSample], val: Sequence[FileSample]) -> str:
    """Return the note on how many images were held out as `val` from `train`, and whether in whole groups."""
    if not val:
        return "With so few labels, no image is held out: all are trained on, and there is no score."
    train_groups = {sample.name.rpartition("/")[0] for sample in train}
    val_groups = {sample.name.rpartition("/")[0] for sample in val}
    note = f"With no separate validation split, a seeded {len(val):,} of {len(train) + len(val):,} images are held out"
    if len(train_groups | val_groups) > 1 and train_groups.isdisjoint(val_groups):
        return f"{note}, in whole groups: {format_items(sorted(val_groups))}."
    is_shared = val_groups & train_groups - {""}
    return note + (". Groups have images in both splits, which can inflate scores." if is_shared else ".")


def describe_images(scans: Sequence[Scan], bands: Bands, intensity_range: tuple[float, ...] | None) -> Iterator[str]:
    """Yield the notes on the orientation, stacks, `bands` and `intensity_range` of the images in `scans`."""
    if image_count := sum(scan.image.transpose is not None for scan in scans):
        mask_count = sum(scan.mask_transpose is not None for scan in scans)
        yield f"{image_count:,} images have an EXIF orientation, applied to {mask_count:,} masks: check the overlays."
    if stack_count := sum(scan.pair.page == 0 for scan in scans):
        yield f"{stack_count:,} files are stacks, and each of their pages counts as an image."
    if not bands and (count := max({scan.image.band_count for scan in scans} - {3}, default=0)):
        used, example = ("first three are", f"{count},1,2") if count > 3 else ("first is", "1,2,2")
        yield f"Images have {count} bands, and the {used} used. Choose others with --bands {example}."
    if intensity_range and (stats := [scan.image.stats for scan in scans if scan.image.stats]):
        black, white = intensity_range
        yield f"Images have more than 8 bits: {black:g} is read as black and {white:g} as white (--photo-range)."
        if clipped_count := sum(item.low > white or item.high < black + (white - black) / 50 for item in stats):
            yield f"{clipped_count:,} images are all white or nearly black in that range: check the overlays."


def describe_masks(scans: Sequence[Scan], samples: Sequence[FileSample], mapping: LabelMapping) -> Iterator[str]:
    """Yield the notes on unedited predictions, strokes and inverted masks among `scans` and their `samples`."""
    if uncorrected := [scan.pair.mask.name for scan in scans if scan.is_uncorrected]:
        yield (
            f"{len(uncorrected):,} of {len(scans):,} masks, such as {uncorrected[0]}, are uncorrected predictions of "
            "csslib. They are never scored, and training on them reproduces that model's errors."
        )
    yield from _describe_strokes(scans, samples, mapping)
    foreground = [class_id for class_id in mapping.classes if class_id != mapping.background]
    if len(foreground) == 1 and all(sample.pixels.get(foreground[0], 0) > sum(sample.counts) / 2 for sample in samples):
        name = mapping.classes[foreground[0]]
        advice = f" If it is the black part, give --class-names '0,{name},255,background'." * (foreground == [255])
        yield f"{name!r} fills most of every mask: check that it is not the background.{advice}"


def _describe_strokes(scans: Sequence[Scan], samples: Sequence[FileSample], mapping: LabelMapping) -> Iterator[str]:
    """Thin objects look like strokes, so only the user can tell that a background was never painted."""
    total_count = sum(sum(sample.counts) for sample in samples)
    labeled_fraction = sum(sum(sample.pixels.values()) for sample in samples) / total_count
    if labeled_fraction < 0.5:
        yield f"{labeled_fraction:.1%} of the pixels are labeled. The rest are unknown: neither trained on nor scored."
    elif mapping.background == 0 and mapping.transparent_id is None and not scans[0].pair.annotation:
        value = TRANSPARENT if any(0 in scan.transparent for scan in scans) else 0
        if value or all(
            sample.pixels.get(0, 0) > SPARSE_BACKGROUND_FRACTION * sum(sample.counts) for sample in samples
        ):
            yield (
                f"All that is {value} in the masks is read as background. If they are strokes, and the rest is "
                f"unknown, set ignore to {value}."
            )
