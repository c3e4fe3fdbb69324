"""From an image to the network's input. Training, evaluation and prediction all go through `resize_images`."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

Box = tuple[int, int, int, int]  # top, left, height and width in pixels: a crop, or one tile of a large image
LOG_ASPECT_RATIOS = torch.tensor([3 / 4, 4 / 3]).log().tolist()  # the range of a crop's width over its height


def image_to_tensor(image: Image.Image) -> Tensor:
    """Convert an RGB `image` to 1×3×H×W uint8, channels-last."""
    return torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)


def resize_images(images: Tensor, size: tuple[int, int], box: Box | None = None) -> Tensor:
    """Resize B×3×H×W uint8 `images`, or the `box` of each, to `size` with antialiasing."""
    return F.interpolate(_crop_box(images, box), size, mode="bilinear", antialias=True)


def resize_labels(labels: Tensor, size: tuple[int, int], box: Box | None = None) -> Tensor:
    """Sample B×H×W `labels`, or the `box` of each, at the cell centers of a grid of `size`."""
    return F.interpolate(_crop_box(labels, box)[None].float(), size, mode="nearest-exact")[0].to(labels.dtype)


def augment_batch(
    images: Tensor, labels: Tensor, size: int, label_size: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Apply the reference implementations' random crop, of half the area or more, and horizontal flip.

    Args:
        images: B×3×H×W uint8.
        labels: B×H×W.
        size: The height and width of the returned images.
        label_size: The height and width of the returned labels.
        generator: The source of randomness; torch's global one by default.

    Returns:
        The images and the labels, all with the same crop and flip.
    """
    box = sample_crop_box(images.shape[2], images.shape[3], generator)
    images = resize_images(images, (size, size), box)
    labels = resize_labels(labels, (label_size, label_size), box)
    if torch.rand((), generator=generator) < 0.5:
        return v2.functional.horizontal_flip(images), v2.functional.horizontal_flip(labels)
    return images, labels


def sample_crop_box(height: int, width: int, generator: torch.Generator | None) -> Box:
    """Sample a crop as RandomResizedCrop does. torchvision's takes no `generator`, which each loader thread needs."""
    for _ in range(10):
        area = height * width * torch.empty(1).uniform_(0.5, 2, generator=generator).item()
        ratio = torch.empty(1).uniform_(*LOG_ASPECT_RATIOS, generator=generator).exp().item()
        crop_height = round(math.sqrt(area / ratio))
        crop_width = round(math.sqrt(area * ratio))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top = int(torch.randint(height - crop_height + 1, (), generator=generator))
            left = int(torch.randint(width - crop_width + 1, (), generator=generator))
            return top, left, crop_height, crop_width
    crop_height = min(height, round(width / (3 / 4)))
    crop_width = min(width, round(height * (4 / 3)))
    return (height - crop_height) // 2, (width - crop_width) // 2, crop_height, crop_width


def crop_image(image: Image.Image, box: Box) -> Image.Image:
    """Return the part of `image` in `box`."""
    top, left, height, width = box
    return image.crop((left, top, left + width, top + height))


def crop_mask(mask: np.ndarray, box: Box) -> np.ndarray:
    """Return a view of the part of the H×W `mask` in `box`."""
    top, left, height, width = box
    return mask[top : top + height, left : left + width]


def compute_center_crop(height: int, width: int) -> Box:
    """Return the largest centered square of a `height`×`width` image, which the reference implementations evaluate."""
    size = min(height, width)
    return (height - size) // 2, (width - size) // 2, size, size


def _crop_box(maps: Tensor, box: Box | None) -> Tensor:
    return maps if box is None else v2.functional.crop(maps, *box)
