"""Reading a pair of torch `Dataset`s as labeled images."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from PIL import Image

from csslib.config import Config
from csslib.data.dataset import IGNORE, MAX_CLASSES, MAX_PIXELS, Dataset, normalize_name
from csslib.errors import UserError
from csslib.readers.class_tables import build_class_table

TORCH_DATA = "<torch datasets>"  # a run's `data` setting, in place of a path
SPLIT_NAMES = ("train", "val")


class MapDataset(Protocol):
    """A map-style torch `Dataset` whose items are (image, mask), or mappings with those two keys."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


@dataclass(frozen=True)
class TorchSample:
    """A `Sample` that reads one item of a user's dataset when asked."""

    name: str
    digest: bytes  # of the image and the mask
    photo_digest: bytes
    pixels: Mapping[int, int] = field(compare=False)
    source: MapDataset = field(compare=False, repr=False)
    index: int
    ignore: int | None

    def photo(self) -> Image.Image:
        """Return the item's RGB image."""
        return Image.fromarray(self.read_item()[0])

    def mask(self) -> np.ndarray:
        """Return the item's H×W int32 class ids, and IGNORE."""
        return self.read_item()[1]

    def read_item(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the H×W×3 image and the H×W mask, or raise a UserError if they differ from the first read."""
        image, mask = _read_item(self.source, self.index, self.name, self.ignore)
        if _hash_array(mask, _hash_array(image)) != self.digest:
            raise UserError(f"data: {self.name} differs between reads. Remove random transforms: csslib augments.")
        return image, mask


def open_torch_datasets(datasets: object, config: Config) -> Dataset:
    """Read and check every item of a training and a validation dataset.

    Args:
        datasets: Two `MapDataset`s. An image is a PIL image, or an H×W, H×W×C or C×H×W array or tensor with 1 or 3
            channels, of uint8 or of floats from 0 to 1. A mask is H×W class ids; negative ones are ignored.
        config: Gives `class_names`, `background` and `ignore`.

    Returns:
        A dataset whose fingerprint covers the pixels, the classes and the split.
    """
    if not (isinstance(datasets, Sequence) and len(datasets) == 2 and all(map(_is_map_dataset, datasets))):
        parts = datasets[:3] if isinstance(datasets, tuple | list) else [datasets]
        raise UserError(
            "data must be a name, a path, or a pair (train, validation) of torch Datasets with __len__ and "
            f"__getitem__; got {', '.join(type(part).__name__ for part in parts) or 'nothing'}."
        )
    unused = [name for name in config.names("folder") if name not in ("class_names", "background", "ignore")]
    if given := [name for name in unused if getattr(config, name) is not None]:
        raise UserError(f"{given[0]} applies to directories, not to torch Datasets. Leave it out.")
    if config.processes > 1:
        raise UserError("processes cannot pass torch Datasets to other processes. Start a script with torchrun.")
    classes, background, ignore = _resolve_classes(config)
    train, val = (_scan(source, name, classes, ignore) for source, name in zip(datasets, SPLIT_NAMES, strict=True))
    if not any(sample.pixels.keys() - {background} for sample in train):
        raise UserError("data: no training mask holds a class; every pixel is background or ignored.")
    contents = (classes, background, [sample.digest for sample in train], [sample.digest for sample in val])
    return Dataset(
        "torch", classes, background, train, val, hashlib.sha256(repr(contents).encode()).hexdigest(), ignore
    )


def _is_map_dataset(value: object) -> bool:
    is_other = isinstance(value, str | Mapping | torch.Tensor | np.ndarray | torch.utils.data.IterableDataset)
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not is_other


def _resolve_classes(config: Config) -> tuple[dict[int, str], int | None, int | None]:
    """Return the class names by id, the background's id and the ignored id."""
    if not config.class_names:
        raise UserError("torch Datasets need class_names, by id: for example class_names=['background', 'cat'].")
    classes = dict(sorted(build_class_table(config.class_names).names.items()))
    ids_by_name = {normalize_name(name): class_id for class_id, name in classes.items()}
    if len(ids_by_name) < len(classes) or len(classes) > MAX_CLASSES:
        raise UserError(f"class_names must hold at most {MAX_CLASSES:,} names, and none twice.")

    def resolve_id(setting: str, default: int | None) -> int | None:
        value = getattr(config, setting)
        if value is None or isinstance(value, int):
            return default if value is None else value
        if normalize_name(value) not in (*ids_by_name, "none"):
            raise UserError(f"{setting}={value!r} must be an id, 'none', or one of {list(classes.values())}.")
        return ids_by_name.get(normalize_name(value))

    ignore = resolve_id("ignore", None if 255 in classes else 255)
    classes = {class_id: name for class_id, name in classes.items() if class_id != ignore}
    background = resolve_id("background", ids_by_name.get("background"))
    if background is not None and background not in classes:
        raise UserError(f"background={config.background!r} must be one of {classes}, and not the ignored id.")
    return classes, background, ignore if ignore is None or ignore >= 0 else None


def _scan(source: MapDataset, split_name: str, classes: Mapping[int, str], ignore: int | None) -> list[TorchSample]:
    if not len(source):
        raise UserError(f"data: the {split_name} Dataset is empty.")
    samples = []
    for index in range(len(source)):
        name = f"{split_name}[{index}]"
        image, mask = _read_item(source, index, name, ignore)
        ids, counts = np.unique(mask[mask != IGNORE], return_counts=True)
        pixel_counts = dict(zip(ids.tolist(), counts.tolist(), strict=True))
        if unknown_ids := sorted(pixel_counts.keys() - classes.keys()):
            raise UserError(
                f"data: the mask of {name} holds {unknown_ids[:10]}, but class_names has ids {min(classes)} to "
                f"{max(classes)}. Name every id, or set ignore to the id of unlabeled pixels."
            )
        image_digest = _hash_array(image)
        samples.append(
            TorchSample(name, _hash_array(mask, image_digest), image_digest, pixel_counts, source, index, ignore)
        )
    for sample in samples[:8]:
        sample.read_item()  # finds random transforms before training starts
    return samples


def _read_item(source: MapDataset, index: int, name: str, ignore: int | None) -> tuple[np.ndarray, np.ndarray]:
    item = source[index]
    if isinstance(item, Mapping) and item.keys() >= {"image", "mask"}:
        item = (item["image"], item["mask"])
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise UserError(
            f"data: {name} must be (image, mask), or a mapping with the keys 'image' and 'mask'; got "
            f"{type(item).__name__}{f' of length {len(item)}' if isinstance(item, tuple | list | Mapping) else ''}."
        )
    mask = _convert_mask(item[1], f"the mask of {name}", ignore)
    return _convert_image(item[0], f"the image of {name}", mask.shape), mask


def _convert_mask(value: object, description: str, ignore: int | None) -> np.ndarray:
    mask = _to_array(value, description)
    if mask.ndim == 3 and 1 in (mask.shape[0], mask.shape[2]):
        mask = mask[0] if mask.shape[0] == 1 else mask[..., 0]
    if mask.ndim != 2 or not 0 < mask.size <= MAX_PIXELS:
        raise UserError(
            f"data: {description} must be H×W class ids, of at most {MAX_PIXELS:,} pixels; got shape {mask.shape}."
        )
    if mask.dtype.kind == "f" and not (mask == mask.round()).all() or mask.max() >= 2**31:
        raise UserError(
            f"data: {description} must hold integer class ids. Do not apply ToTensor, which divides by 255."
        )
    mask = mask.astype(np.int32)
    return np.where((mask < 0) | (mask == ignore), IGNORE, mask)


def _convert_image(value: object, description: str, size: tuple[int, ...]) -> np.ndarray:
    if isinstance(value, Image.Image) and not value.mode.startswith(("I", "F")):
        value = value.convert("RGB")
    image = _to_array(value, description)
    shape = image.shape
    if shape in ((1, *size), (3, *size)):
        image = np.moveaxis(image, 0, 2)
    elif shape not in (size, (*size, 1), (*size, 3)):
        raise UserError(f"data: {description} must have its mask's size {size} and 1 or 3 channels; got shape {shape}.")
    if image.dtype != np.uint8:
        if not (image.dtype.kind in "fb" and image.min() >= -1e-3 and image.max() <= 1 + 1e-3):
            raise UserError(
                f"data: {description} must be uint8, or floats from 0 to 1; got {image.dtype} from {image.min():.3g} "
                f"to {image.max():.3g}. Leave normalization out: csslib applies the backbone's own."
            )
        image = (image * 255).round().astype(np.uint8)
    return np.broadcast_to(np.atleast_3d(image), (*size, 3)).copy()


def _to_array(value: object, description: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if not isinstance(value, np.ndarray | Image.Image):
        raise UserError(f"data: {description} must be a tensor, an array or a PIL image; got {type(value).__name__}.")
    array = np.asarray(value)
    if array.dtype.kind not in "buif":
        raise UserError(f"data: {description} must hold real numbers; got {array.dtype}.")
    return array


def _hash_array(array: np.ndarray, prefix: bytes = b"") -> bytes:
    return hashlib.sha256(prefix + repr(array.shape).encode() + array.tobytes()).digest()
