"""A grid of labeled images with a legend. It is rendered with Pillow, so that a widget redraws in milliseconds."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import ClassVar, Self

import matplotlib
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from csslib.viz.colors import Color

Panel = Image.Image | np.ndarray
Legend = Mapping[str, Color]
GAP = 6  # all in pixels
LINE_HEIGHT = 20
SWATCH_SIZE = 14
COLORBAR_WIDTH = 160
MAX_LABEL_WIDTH = 240


class Renderable:
    """A figure that displays itself in a notebook, and can be saved as a PNG file."""

    def _repr_png_(self) -> bytes:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "<figure>"

    def save(self, path: str | Path) -> Self:
        """Write the figure to `path` as a PNG, and return the figure."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self._repr_png_())
        return self

    def keep(self, name: str) -> Self:
        """Save the figure as $CSSLIB_FIGURES/`name`.png if that variable is set, as by `make notebooks`."""
        directory = os.environ.get("CSSLIB_FIGURES")
        return self.save(Path(directory) / f"{name}.png") if directory else self


@dataclass(repr=False, eq=False)
class ImageGrid(Renderable):
    """A grid of images, each at its own aspect ratio, above a legend, color bars and a caption.

    Args:
        rows: The panels of each row, by the row's label. A panel is a PIL image or an H×W×3 uint8 array.
        titles: One title per column; or, by row label, one per panel.
        legend: The color of each class name.
        caption: Text below the legend.
        colorbars: For each kind of heat map, by name, the value of its brightest color. The darkest is 0.
        cell_size: The width and height of every cell. By default they are chosen to fit a notebook.

    Example:
        >>> ImageGrid({"image": images, "mask": masks}, titles=["a", "b"], legend={"cat": (230, 159, 0)})
    """

    rows: Mapping[str, Sequence[Panel]]
    titles: Sequence[str] | Mapping[str, Sequence[str]] = ()
    legend: Legend = field(default_factory=dict)
    caption: str = ""
    _: KW_ONLY
    colorbars: Mapping[str, float] = field(default_factory=dict)
    cell_size: tuple[int, int] | None = None
    target_width: ClassVar[int] = 840
    max_cell_height: ClassVar[int] = 192

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.render().save(buffer, "PNG", compress_level=3)
        return buffer.getvalue()

    def render(self) -> Image.Image:
        """Return the grid as one RGB image."""
        rows = {label: list(map(_to_image, panels)) for label, panels in self.rows.items()}
        titles = self.titles if isinstance(self.titles, Mapping) else {next(iter(rows)): self.titles}
        widths, height = self._compute_cell_sizes(list(rows.values()))
        left = max(map(_measure_text, rows)) + 2 * GAP if any(rows) else 0
        offsets = list(accumulate((width + GAP for width in widths), initial=left))
        title_heights = {
            label: LINE_HEIGHT * max((title.count("\n") + 1 for title in titles.get(label, ())), default=0)
            for label in rows
        }
        footer = self._render_footer(offsets[-1] - GAP, max(left, GAP))
        grid_height = len(rows) * (height + GAP) + sum(title_heights.values())
        canvas = Image.new("RGB", (footer.width, grid_height + footer.height), "white")
        canvas.paste(footer, (0, grid_height))
        draw = ImageDraw.Draw(canvas)
        y = 0
        for label, panels in rows.items():
            y += title_heights[label]
            for title, x, width in zip(titles.get(label, ()), offsets, widths, strict=False):
                text = "\n".join(_shorten_text(line, width) for line in title.split("\n"))
                draw.text((x + width / 2, y - 3), text, "black", _load_font(), "md", align="center")
            draw.text((left - GAP, y + height / 2), label, "black", _load_font(), "rm", align="right")
            for panel, x, width in zip(panels, offsets, widths, strict=False):
                resized = _resize_to_fit(panel, width, height)
                canvas.paste(resized, (x + (width - resized.width) // 2, y))
            y += height + GAP
        return canvas

    def _compute_cell_sizes(self, rows: list[list[Image.Image]]) -> tuple[list[int], int]:
        """Return each column's width, from the median aspect ratio of its panels, and the height of all cells."""
        columns = [[row[index] for row in rows if index < len(row)] for index in range(max(map(len, rows)))]
        if self.cell_size:
            return [self.cell_size[0]] * len(columns), self.cell_size[1]
        ratios = np.clip([median(panel.width / panel.height for panel in column) for column in columns], 0.75, 3)
        height = int(np.clip(self.target_width / ratios.sum(), 80, self.max_cell_height))
        return [round(height * ratio) for ratio in ratios], height

    def _render_footer(self, min_width: int, left: int) -> Image.Image:
        """Render the legend from x = `left`, wrapped at `min_width` or 400 pixels; then color bars and caption."""
        swatches = []
        x, y = left, 0
        width = max(min_width, _measure_text(self.caption) + 2 * GAP)
        for name, color in self.legend.items():
            label = _shorten_text(name, MAX_LABEL_WIDTH)
            entry_width = SWATCH_SIZE + _measure_text(label) + 3 * GAP
            if x > left and x + entry_width > max(width, 400):
                x, y = left, y + LINE_HEIGHT
            swatches.append((x, y, label, color))
            x += entry_width
            width = max(width, x)
        y += LINE_HEIGHT * bool(swatches)
        line_count = len(self.colorbars) + len(self.caption.splitlines())
        footer = Image.new("RGB", (width, y + LINE_HEIGHT * line_count), "white")
        draw = ImageDraw.Draw(footer)
        for x, top, label, color in swatches:
            draw.rectangle((x, top, x + SWATCH_SIZE, top + SWATCH_SIZE), color, outline="gray")
            draw.text((x + SWATCH_SIZE + GAP, top), label, "black", _load_font())
        for name, maximum in self.colorbars.items():
            label = f"{_shorten_text(name, MAX_LABEL_WIDTH)}:  0"
            x = _measure_text(label) + 2 * GAP
            draw.text((GAP, y), label, "black", _load_font())
            footer.paste(Image.fromarray(heat(np.tile(np.arange(COLORBAR_WIDTH), (SWATCH_SIZE, 1)))), (x, y))
            draw.text((x + COLORBAR_WIDTH + GAP, y), f"{maximum:.3g}", "black", _load_font())
            y += LINE_HEIGHT
        draw.text((GAP, y), self.caption, "black", _load_font())
        return footer


def heat(values: ArrayLike, top: float | None = None) -> np.ndarray:
    """Map H×W `values` to H×W×3 colors, from dark at 0 to bright at `top`, which defaults to their maximum."""
    array = np.asarray(values, dtype=float)
    return matplotlib.colormaps["magma"](array / ((array.max() if top is None else top) or 1), bytes=True)[..., :3]


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf", 13)


def _measure_text(text: str) -> int:
    return max(round(_load_font().getlength(line)) for line in text.split("\n"))


def _shorten_text(text: str, max_width: int) -> str:
    """Fit `text` on one line by eliding its middle, since names tend to differ at either end."""
    text = " ".join(text.split())
    elided = [f"{text[:length]}…{text[-length:]}" for length in range(min(len(text) // 2, 60), 0, -1)]
    return next((candidate for candidate in (text, *elided) if _measure_text(candidate) <= max_width), "…")


def _to_image(panel: Panel) -> Image.Image:
    return panel if isinstance(panel, Image.Image) else Image.fromarray(panel)


def _resize_to_fit(image: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / image.width, height / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
