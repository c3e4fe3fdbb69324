"""A trained network with its classes, ready for prediction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from csslib.data.transforms import Box, crop_image, image_to_tensor, resize_images
from csslib.errors import UserError
from csslib.inference.sliding_window import (
    BATCH_SIZE,
    RowBlock,
    SlidingWindow,
    count_block_rows,
    merge_scales,
    predict_outputs,
)
from csslib.model.network import ClassMap, Network
from csslib.readers.files import InvalidFileError, index_by_stem
from csslib.readers.images import ImageSource, list_images, read_image
from csslib.readers.tiff import list_pages
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import log
from csslib.runtime.threads import apply_in_chunks


class Segmenter:
    """A trained network with its classes. `csslib.load` returns one.

    Attributes:
        classes: {id: name} of every class that it can predict.
        background: The background's id, or None if it has none.
        tile: The tile size in pixels, or None to process images whole. It is as in training; change it for images
            that show objects at another scale. A class that `extend` added at a tile size of its own keeps that.
        temperature: The divisor of the logits in `probabilities`.

    Example:
        >>> model = csslib.load("runs/mine")
        >>> mask = model.predict("image.jpg")
    """

    def __init__(self, network: Network, outputs: ClassMap, hardware: DeviceContext) -> None:
        self.network = hardware.prepare_module(network.for_inference())
        self.outputs = outputs
        self.hardware = hardware
        start = int(outputs.closed)
        self.classes = dict(sorted(zip(outputs.ids[start:], outputs.names[start:], strict=True)))
        self.background = None if outputs.closed else outputs.ids[0]
        self.tile = network.architecture.tile
        self.temperature = network.architecture.temperature or network.default_temperature

    def __repr__(self) -> str:
        return f"Segmenter({self.network.architecture.backbone}, {self.classes})"

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> Any:
        """Predict class ids.

        Args:
            images: A path, a PIL image or an array; a list of those; or a directory, which is searched recursively.

        Returns:
            An H×W array for an image, and pages×H×W for a TIFF stack; a list of those for a list; and for a directory
            a dict whose keys are the relative paths without their suffixes.
        """
        if isinstance(images, str | Path) and Path(images).expanduser().is_dir():
            files = find_image_files(Path(images).expanduser())
            return dict(zip(files, self.predict(files.values()), strict=True))
        if isinstance(images, ImageSource):
            return self.predict([images])[0]
        page_counts = []

        def read_pages() -> Iterator[Image.Image]:
            for source in images:
                pages = list_pages(Path(source).expanduser()) if isinstance(source, str | Path) else [None]
                page_counts.append(len(pages))
                yield from (self.read_image(source, page) for page in pages)

        masks = iter(list(self.predict_masks(read_pages())))
        return [next(masks) if count == 1 else _stack_pages(list(islice(masks, count))) for count in page_counts]

    def probabilities(self, image: ImageSource) -> np.ndarray:
        """Return K×H×W float32 probabilities for one image, in the order of `classes`. The argmax is `predict`'s."""
        ((size, blocks),) = self._score_images([image])
        result = np.empty((len(self.classes), *size), np.float32)
        order = [self.outputs.ids.index(class_id, int(self.outputs.closed)) for class_id in self.classes]
        for block in blocks:
            predicted = predict_outputs(block.scores, block.size)
            for part in block.upsample_rows():
                probabilities = self.compute_probabilities(part.scores)
                # Rounding can tie another class with the predicted one, which is then raised by the smallest step.
                indices = predicted[part.top - block.top :][: part.size[0]].long()[None]
                runner_up = probabilities.scatter(0, indices, 0).amax(0, keepdim=True)
                probabilities.scatter_(0, indices, probabilities.gather(0, indices).maximum(runner_up * (1 + 2**-22)))
                result[:, part.rows] = probabilities[order].cpu().numpy()
        return result

    def read_image(self, source: ImageSource, page: int | None = None) -> Image.Image:
        """Read `source`, or one `page` of a stack, as RGB, with the bands and intensity range used in training."""
        return read_image(source, page, **self.network.architecture.photo_options)

    def predict_masks(self, images: Iterable[ImageSource]) -> Iterator[np.ndarray]:
        """Yield an H×W mask of class ids for each of `images`, which are processed in batches."""
        return (layers[0] for layers in self.predict_layers(images))

    def predict_layers(self, images: Iterable[ImageSource], confidence: bool = False) -> Iterator[list[np.ndarray]]:
        """Yield [H×W mask] for each of `images`; with `confidence`, [mask, the class's probability as 0..255]."""
        ids = np.array(self.outputs.ids).astype(np.uint8 if max(self.classes) < 256 else np.uint16)
        for size, blocks in self._score_images(images):
            layers = [np.empty(size, dtype) for dtype in (ids.dtype, np.uint8)[: 1 + confidence]]
            for block in blocks:
                layers[0][block.rows] = ids[predict_outputs(block.scores, block.size).cpu().numpy()]
                for part in block.upsample_rows() if confidence else ():
                    layers[1][part.rows] = (255 * self.compute_probabilities(part.scores).amax(0)).round().cpu().numpy()
            yield layers

    def list_scales(self) -> list[tuple[int | None, list[int]]]:
        """Return each pass's tile size and the outputs that it predicts. The first pass is at `tile`."""
        output_tiles = self.outputs.get_output_tiles()
        outputs = range(len(self.outputs.ids))
        return [
            (tile_size or self.tile, [output for output in outputs if output_tiles.get(output) == tile_size])
            for tile_size in (None, *sorted(set(output_tiles.values())))
        ]

    @property
    def is_tiled(self) -> bool:
        """Whether any class is predicted in tiles."""
        return bool(self.tile or self.outputs.class_tiles)

    def score_image(self, image: Image.Image, keep_prefix: bool = False) -> Iterator[RowBlock]:
        """Yield the scores of an RGB `image`, from its top down. `keep_prefix` is as in `compute_scores`."""
        size = (image.height, image.width)

        def score_boxes(boxes: Sequence[Box]) -> Tensor:
            crops = (crop_image(image, box) for box in boxes)
            return self.compute_scores(self.hardware.to_device(torch.cat(list(map(self.resize, crops)))), keep_prefix)

        if not self.is_tiled:
            yield RowBlock(score_boxes([(0, 0, *size)])[0], size)
            return
        tile_sizes, output_groups = zip(*self.list_scales(), strict=True)
        windows = [SlidingWindow(size, tile_size, score_boxes) for tile_size in tile_sizes]
        columns = torch.arange(image.width)
        for rows in torch.arange(image.height).split(count_block_rows(len(self.outputs.ids), image.width)):
            scores = merge_scales([window.blend(rows, columns) for window in windows], output_groups)
            yield RowBlock(scores, (len(rows), image.width), int(rows[0]))

    def resize(self, image: Image.Image) -> Tensor:
        """Return an RGB `image` as the network's 1×3×size×size uint8 input."""
        return resize_images(image_to_tensor(image), (self.network.architecture.size,) * 2)

    def _score_images(self, sources: Iterable[ImageSource]) -> Iterator[tuple[tuple[int, int], Iterable[RowBlock]]]:
        """Yield each image's (height, width) and its scores. Whole images are processed in batches."""
        images = map(self.read_image, sources)
        if self.is_tiled:
            yield from ((image.size[::-1], self.score_image(image)) for image in images)
            return
        for batch in batched(((self.resize(image), image.size[::-1]) for image in images), BATCH_SIZE, strict=False):
            inputs, sizes = zip(*batch, strict=True)
            batch_scores = self.compute_scores(self.hardware.to_device(torch.cat(inputs)))
            for scores, size in zip(batch_scores, sizes, strict=True):
                yield size, [RowBlock(scores, size)]

    def compute_logits(self, scores: Tensor) -> Tensor:
        """Return the logits of K×... `scores`, before the temperature. An output that is never predicted gets −∞."""
        logits = self.network.convert_to_logits(scores)
        if self.outputs.closed:
            logits = torch.cat([torch.full_like(logits[:1], -torch.inf), logits[1:]])
        for class_id, scale in self.outputs.temperature_scales:
            if class_id in self.outputs.ids:
                is_predicted = logits[self.outputs.ids.index(class_id)] >= logits.amax(0)
                logits = torch.where(is_predicted, logits / scale, logits)
        return logits

    def compute_probabilities(self, scores: Tensor) -> Tensor:
        """Return the calibrated probabilities of K×... `scores`, in the order of the outputs."""
        return (self.compute_logits(scores) / self.temperature).softmax(0)

    @torch.no_grad()
    def compute_scores(self, images: Tensor, keep_prefix: bool = False) -> Tensor:
        """Run the network.

        Args:
            images: B×3×size×size uint8.
            keep_prefix: Whether to cache the frozen layers' output, for images that will be scored again.

        Returns:
            B×K×h×w scores, whose argmax is the prediction.
        """
        with self.hardware.autocast():
            prefix = self.hardware.caches.get_prefix(self.network, images) if keep_prefix else None
            if prefix is None and self.network.has_frozen_prefix:
                prefix = apply_in_chunks(self.network.prefix, 1, images)
            features = self.network.encode(images, prefix)
        return self.finish_scores(self.network.score(features.float(), images))

    def finish_scores(self, scores: Tensor) -> Tensor:
        """Return the network's B×K×h×w `scores` with the background's set so that their argmax is the prediction."""
        if self.outputs.closed:
            return torch.cat([scores[:, 1:].amin(1, keepdim=True) - 1, scores[:, 1:]], 1)
        if self.network.architecture.rule == "sigmoid":
            return torch.cat([torch.zeros_like(scores[:, :1]), scores[:, 1:]], 1)
        return scores


def find_image_files(source: Path, exclude: Iterable[Path] = ()) -> dict[str, Path]:
    """List the images to predict, and log every file that is skipped.

    Args:
        source: An image file, or a directory, which is searched recursively.
        exclude: Subdirectories that are not searched.

    Returns:
        {relative POSIX path without its suffix: file}.
    """
    if not source.is_dir():
        return {source.stem: source}
    listing = list_images(source, exclude=list(exclude))
    for reason in dict.fromkeys(listing.skipped.values()):
        names = [path.relative_to(source).as_posix() for path, cause in listing.skipped.items() if cause == reason]
        log.warning(
            f"Skipped {len(names):,} in {source}, {reason}: {', '.join(names[:20])}{', ...' * (len(names) > 20)}"
        )
    duplicates: list[InvalidFileError] = []
    files = index_by_stem(
        ((path.relative_to(source).with_suffix("").as_posix(), path) for path in listing.images), duplicates
    )
    if duplicates or not files:
        raise UserError("\n".join(map(str, duplicates)) or f"{source} and its subdirectories hold no images.")
    return files


def _stack_pages(masks: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Pages of different sizes stay a list."""
    return np.stack(masks) if len({mask.shape for mask in masks}) == 1 else masks
