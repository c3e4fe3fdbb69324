"""From a mask to polygons that give the same pixels under COCO's rasterizer and under labelme's."""

from collections.abc import Iterable

import numpy as np
from contourpy import contour_generator
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

# COCO fills the pixels whose centers are inside a polygon; labelme also fills those that its outline passes through.
# So an outline runs inside the region's boundary pixels, this far beyond their centers.
OUTLINE_OFFSET = 0.4
TOLERANCES = (4, 2, 1, 0.7, 0.5, 0.01)  # in pixels, tried in turn; the last removes only collinear vertices
MAX_AREA_ERROR = 0.01  # the fraction of a region's pixels that simplification may change


def trace_polygons(mask: np.ndarray, class_ids: Iterable[int]) -> list[tuple[int, np.ndarray]]:
    """Outline each 4-connected region of a mask.

    Neither format has holes, so each hole is joined to its region's outline by a cut of zero width.

    Args:
        mask: H×W class ids.
        class_ids: The classes to outline.

    Returns:
        Each region's class id, and its N×2 vertices as (x, y). Pixel (0, 0) covers the unit square at the origin.
        Larger regions come first, so that their coarser outlines are not drawn over small neighbors.
    """
    from scipy import ndimage  # slow to import

    regions = []
    for class_id in sorted(set(class_ids).intersection(np.flatnonzero(np.bincount(mask.ravel())).tolist())):
        components, _ = ndimage.label(mask == class_id)
        for index, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
            region = np.pad(components[rows, columns] == index, 1)
            vertices = _simplify_outline(_trace_outline(region), region)
            regions.append((region.sum(), class_id, (vertices + (columns.start - 1, rows.start - 1)).round(1)))
    return [(class_id, vertices) for _, class_id, vertices in sorted(regions, key=lambda entry: -entry[0])]


def _trace_outline(region: np.ndarray) -> np.ndarray:
    """Return one closed ring around a zero-padded boolean `region` and its holes."""
    lines = contour_generator(z=region, line_type="Separate").lines(1 - OUTLINE_OFFSET)
    rings = [(np.asarray(line)[:-1] + 0.5).round(1) for line in lines]
    outline, *holes = sorted(rings, key=lambda ring: ring[:, 1].min())
    for hole in holes:  # from the top down, so the boundary straight above a hole is already in the outline
        hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
        x, y = hole[0]
        above = np.flatnonzero((outline[:, 0] == x) & (outline[:, 1] < y))
        index = above[outline[above, 1].argmax()]
        outline = np.concatenate([outline[: index + 1], hole, hole[:1], outline[index:]])
    return np.concatenate([outline, outline[:1]])


def _simplify_outline(ring: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Apply Douglas-Peucker to a closed `ring`, with the largest tolerance that still reproduces `region`."""
    points = ring[:, 0] + 1j * ring[:, 1]
    _, inverse, counts = np.unique(points, return_inverse=True, return_counts=True)
    is_kept = counts[inverse] > 1  # the ends of the ring and of each cut
    for tolerance in TOLERANCES:
        while True:
            kept = np.flatnonzero(is_kept)
            segments = np.cumsum(is_kept[:-1]) - 1
            offsets = points[:-1] - points[kept[segments]]
            directions = np.diff(points[kept])[segments]
            projections = (offsets * directions.conj()).real / np.maximum(abs(directions) ** 2, 1e-9)
            distances = abs(offsets - projections.clip(0, 1) * directions)
            farthest = np.flatnonzero(
                (distances == np.maximum.reduceat(distances, kept[:-1])[segments]) & (distances > tolerance)
            )
            if not len(farthest):
                break
            is_kept[farthest[np.unique(segments[farthest], return_index=True)[1]]] = True
        vertices = ring[is_kept][:-1]
        if len(vertices) > 2 and _count_wrong_pixels(vertices, region) <= MAX_AREA_ERROR * region.sum():
            break
    return vertices


def _count_wrong_pixels(vertices: np.ndarray, region: np.ndarray) -> int:
    """Return the larger error of COCO's rasterizer and labelme's, which is Pillow's."""
    coordinates = vertices.ravel().tolist()
    (rle,) = coco_mask.frPyObjects([coordinates], *region.shape)
    intersection = coco_mask.merge([rle, coco_mask.encode(np.asfortranarray(region, np.uint8))], intersect=True)
    coco_error = int(coco_mask.area(rle)) + np.count_nonzero(region) - 2 * int(coco_mask.area(intersection))
    canvas = Image.new("1", region.shape[::-1])
    ImageDraw.Draw(canvas).polygon(coordinates, fill=1, outline=1)
    return int(max(coco_error, np.count_nonzero(np.asarray(canvas) != region)))
