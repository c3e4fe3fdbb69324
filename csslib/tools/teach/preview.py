"""What `extend`, or `train` with `ridge`, would make of some strokes: the same fit, on features kept in memory."""

from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import batched, product
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from csslib.architectures.ridge import RidgeNetwork
from csslib.config import Config
from csslib.data.dataset import IGNORE, normalize_name
from csslib.data.tile_size import RegionStatistics, choose_tile_size
from csslib.data.tiles import list_tile_boxes
from csslib.data.transforms import Box, crop_image, crop_mask, resize_labels
from csslib.inference.segmenter import Segmenter
from csslib.inference.sliding_window import SlidingWindow, merge_scales
from csslib.methods.closed_form import LinearHead
from csslib.methods.imprint import ClassifierHead, Imprint
from csslib.methods.labeled_patches import Patches, Scale, plan_scales, select_patches
from csslib.methods.ridge import FirstHead, Ridge, RidgeHead
from csslib.model.build import build_network
from csslib.model.network import ClassMap
from csslib.presets import apply_presets, architecture
from csslib.runs.run import Run
from csslib.runs.serialization import load_step
from csslib.runtime.caches import GIB, TensorCache, get_shared_caches
from csslib.runtime.hardware import CPU
from csslib.runtime.threads import map_in_threads
from csslib.tools.step_planning import add_class_tiles
from csslib.tools.teach.strokes import UNPAINTED

DECODED_IMAGE_COUNT = 2


class Strokes(NamedTuple):
    """One image's strokes."""

    version: Hashable  # changes whenever `mask` does
    mask: np.ndarray  # H×W uint8: 0 is the background
    regions: RegionStatistics


class Preview:
    """A model that is fitted again after each stroke, on the CPU. Images are identified by keys.

    Args:
        run: The run to start from, or None for a new `ridge` model.
        read_image: Returns the RGB image of a key.
        get_size: Returns the width and height of a key's image.
        tile: As in `teach`, validated.

    Attributes:
        model: The model as last fitted.
        tile_size: That of the new classes; None for the run's own, or for whole images if there is no run.
    """

    def __init__(
        self,
        run: Run | None,
        read_image: Callable[[str], Image.Image],
        get_size: Callable[[str], Sequence[int]],
        tile: Any,
    ) -> None:
        head_class: type[LinearHead] = FirstHead
        if run:
            network, class_map, state = load_step(run.verify().path, run.resolve_step_index(None))
            head_class = RidgeHead if isinstance(network, RidgeNetwork) else ClassifierHead
        else:
            config = apply_presets(Config(method="ridge"), "folder", Ridge)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(config.seed)
                network = build_network(architecture(config, Ridge), config.pretrained)
            class_map = ClassMap((0,), ("background",), 1)
            state = {}
        self.model = Segmenter(network, class_map, replace(CPU, caches=get_shared_caches()))  # saving reuses them
        self.tile_size: int | None = None
        self._tile = tile
        self._has_run = bool(run)
        self._head = head_class(self.model.network, state, len(class_map.ids), class_map.has_background)
        self._old_classes = class_map
        self._read_image = lru_cache(DECODED_IMAGE_COUNT)(read_image)
        self._get_size = get_size
        self._tiles = TensorCache(GIB)  # by (key, box): the network's input, the head's, and the feature map's size
        self._patches: dict[Hashable, list[Patches]] = {}  # of the last fit

    def fit(self, strokes: Mapping[str, Strokes], names: Mapping[int, str]) -> Iterator[None]:
        """Fit the head to `strokes`, whose values have `names`. It yields after each batch of tiles that it encodes."""
        old = self._old_classes
        architecture = self.model.network.architecture
        regions = [image.regions for image in strokes.values()]
        image_counts = {value: sum(value in image.sums for image in regions) for value in sorted(names) if value}
        painted = [value for value, count in image_counts.items() if count]
        new_values = [value for value in painted if normalize_name(names[value]) not in map(normalize_name, old.names)]
        new_counts = [image_counts[value] for value in new_values]
        if self._tile == "auto":
            choice = choose_tile_size(regions, new_values, architecture.size, architecture.tile)
            tile_size = choice.size if choice else None
        else:
            tile_size = None if self._tile in (False, architecture.tile) or not new_values else self._tile

        new_ids = range(max(old.ids) + 1, max(old.ids) + 1 + len(new_values))
        classes = replace(old, ids=(*old.ids, *new_ids), names=(*old.names, *(names[value] for value in new_values)))
        if self._has_run:
            classes = add_class_tiles(
                Imprint.calibrate_classes(classes, architecture, new_counts), len(new_ids), tile_size
            )
        network_tile = architecture.tile if self._has_run else tile_size
        outputs = {normalize_name(name): output for output, name in enumerate(classes.names)}
        table = [IGNORE] * (UNPAINTED + 1)
        for value in (0, *painted):
            table[value] = value and outputs[normalize_name(names[value])]
        labeled_outputs = {table[value] for value in painted}

        scales = plan_scales(network_tile, classes.get_output_tiles(), labeled_outputs, len(old.ids), len(classes.ids))
        samples = yield from self._collect_patches(strokes, scales, table)
        if samples and len(classes.ids) > 1:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                self._head.fit(samples, len(samples), labeled_outputs, new_counts, bool(self._has_run and tile_size))
        else:
            self._head.set_weight(self._head.old_weight)
        self.model.outputs = classes
        self.model.tile = network_tile
        self.tile_size = tile_size

    def list_boxes(self, key: str, rows: Tensor, columns: Tensor) -> list[Box]:
        """Return the tiles that `compute_scores` reads, at every scale."""
        return [box for window in self._build_windows(key) for box in window.list_boxes(rows, columns)]

    def encode_tiles(self, key: str, boxes: Sequence[Box]) -> Iterator[None]:
        """Run the backbone on those of `boxes` that are not cached, which is slow. It yields after each batch."""
        for batch in batched(
            [box for box in boxes if (key, box) not in self._tiles], torch.get_num_threads(), strict=False
        ):
            self._read_image(key)  # once, before the threads need it
            map_in_threads(partial(self._encode_tile, key), batch)
            yield

    @torch.no_grad()
    def compute_scores(self, key: str, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the model's K×len(rows)×len(columns) scores at these ascending pixel coordinates."""
        passes = [window.blend(rows, columns) for window in self._build_windows(key)]
        return merge_scales(passes, [outputs for _, outputs in self.model.list_scales()])

    def _collect_patches(
        self, strokes: Mapping[str, Strokes], scales: Sequence[Scale], table: Sequence[int]
    ) -> Generator[None, None, list[Patches]]:
        """Return each painted tile's labeled patches, with `table` as the output of each stroke value."""
        patches: dict[Hashable, list[Patches]] = {}
        for scale, (key, image) in product(scales, strokes.items()):
            cache_key = (key, image.version, scale, tuple(table))
            if cache_key not in self._patches:
                masks = self._crop_strokes(image.mask, scale.tile_size)
                yield from self.encode_tiles(key, list(masks))
                self._patches[cache_key] = [
                    self._select_patches(key, box, torch.tensor(table)[mask], scale) for box, mask in masks.items()
                ]
            patches[cache_key] = self._patches[cache_key]
        self._patches = patches
        return [sample for image_samples in patches.values() for sample in image_samples]

    def _build_windows(self, key: str) -> list[SlidingWindow]:
        def score_box(box: Box) -> Tensor:
            image, features, grid = self._encode_tile(key, box)
            return self.model.finish_scores(self._head.score_features(features, grid.tolist(), image))[0]

        size = self._get_size(key)[::-1]
        return [SlidingWindow(size, tile, partial(map_in_threads, score_box)) for tile, _ in self.model.list_scales()]

    @torch.no_grad()
    def _encode_tile(self, key: str, box: Box) -> Sequence[Tensor]:
        def encode() -> list[Tensor]:
            network = self.model.network
            image = self.model.resize(crop_image(self._read_image(key), box))
            feature_map = network.encode(image, self.model.hardware.caches.get_prefix(network, image))
            return [image, self._head.flatten_features(feature_map), torch.tensor(feature_map.shape[2:])]

        return self._tiles.get_or_compute((key, box), encode)

    def _crop_strokes(self, mask: np.ndarray, tile_size: int | None) -> dict[Box, Tensor]:
        """Return the strokes of each tile that has any, resized as the network's input is."""
        size = (self.model.network.architecture.size,) * 2
        return {
            box: resize_labels(torch.tensor(crop)[None], size)[0].long()
            for box in list_tile_boxes(mask.shape, tile_size)
            if (crop := crop_mask(mask, box)).min() != UNPAINTED
        }

    def _select_patches(self, key: str, box: Box, labels: Tensor, scale: Scale) -> Patches:
        _, features, grid = self._encode_tile(key, box)
        return select_patches(features[0], grid.tolist(), labels, scale)
