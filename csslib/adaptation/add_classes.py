"""`add_classes`: warm-up, training with `SGDKDDLoss`, realignment and prior correction, for any network."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from tqdm import tqdm

from csslib.adaptation.adapter import SegmenterAdapter
from csslib.adaptation.batches import Batch, BatchReader, generate_training_batches, unpack_batch
from csslib.adaptation.change_report import format_report
from csslib.adaptation.output_fitting import fit_new_outputs
from csslib.adaptation.rare_classes import sample_rare_class_images
from csslib.errors import UserError
from csslib.losses.objective import LossDict, SGDKDDLoss, resize_logits
from csslib.training.loop import compute_warmup_decay, run_training_loop

LOSS_WEIGHTS = {"segmentation": 1.0, "dice": 1.0, "kd": 4.0, "sgd": 3.0, "kdd": 1.0}
UNLABELED_LOSS_WEIGHTS = {"sgd": 0.5, "kdd": 0.2}  # "kd" on old images protects more, and costs the new class less
MIN_ITERATIONS = 100
MIN_EPOCHS = 5
BACKBONE_LR_FACTOR = 0.25
CLASSIFIER_LR_FACTOR = 10
MAX_UNLABELED_IMAGES = 128  # for fitting the classifier and for the report; training draws from all of them


@torch.enable_grad()
def add_classes[Model: nn.Module](
    model: Model,
    loader: Iterable[Any],
    names: Sequence[str],
    *,
    unlabeled_loader: Iterable[Any] | None = None,
    validation_loader: Iterable[Any] | None = None,
    background_index: int | None = 0,
    ignore_index: int = 255,
    num_iterations: int | None = None,
    lr: float = 4e-4,
    loss_weights: Mapping[str, float] | None = None,
    paste_probability: float = 0.5,
    fit_iterations: tuple[int, int] = (100, 100),
    image_fraction: float = 0.1,
    verbose: bool = True,
) -> Model:
    """Return a copy of `model`, in evaluation mode, that also predicts the classes `names`.

    Args:
        model: A segmentation network, which is left unchanged. Given a `SegmenterAdapter`, the result is a copy of
            its network.
        loader: Yields B×C×H×W images as the model takes them, and B×H×W labels in the new model's indices: the new
            classes follow the old ones. Label every instance of a new class; old classes may be left as background.
        names: The new classes' names.
        unlabeled_loader: Yields images of the old classes, to distill on.
        validation_loader: Yields held-out images with labels for all classes. Only the report uses them.
        background_index: The background class, or None if there is none. Pixels that are not of a new class may then
            be left as `ignore_index`.
        ignore_index: The label of pixels whose class is unknown.
        num_iterations: Of the whole network's training. The default is 100 or five epochs, whichever is more.
        lr: AdamW's learning rate for the decoder. The backbone's is a quarter of it, and the classifier's tenfold.
        loss_weights: Overrides of `LOSS_WEIGHTS`, and with `unlabeled_loader` of `UNLABELED_LOSS_WEIGHTS`.
        paste_probability: How often an unlabeled image has a labeled image's new classes pasted onto it.
        fit_iterations: Of fitting the new outputs alone: before training (warm-up), and after it (realignment).
        image_fraction: The fraction of all images that show the new classes, for prior correction. It is unused
            with `unlabeled_loader`.
        verbose: Whether to print a progress bar, and a report of each class's IoU.

    Raises:
        UserError: Before training, if the model, a setting or a batch of `loader` is invalid.

    Example:
        >>> new_model = add_classes(model, loader, ["sheep"], unlabeled_loader=old_images)
    """
    weights = LOSS_WEIGHTS | ({} if unlabeled_loader is None else UNLABELED_LOSS_WEIGHTS) | dict(loss_weights or {})
    if weights.keys() != LOSS_WEIGHTS.keys():
        raise UserError(f"loss_weights' keys must be among {list(LOSS_WEIGHTS)}, got {list(loss_weights or {})}.")
    if not (lr > 0 and 0 < image_fraction <= 1 and min(num_iterations or 0, *fit_iterations) >= 0):
        raise UserError(
            "lr must be positive, image_fraction in (0, 1], and iteration counts not negative; got "
            f"{lr=}, {image_fraction=}, {num_iterations=} and {fit_iterations=}."
        )
    for source in (loader, unlabeled_loader, validation_loader):
        if isinstance(source, Iterator | Tensor) or not isinstance(source, Iterable | None):
            raise UserError(f"A loader must be a DataLoader or a list of batches, got {type(source).__name__}.")
    if (first_batch := next(iter(loader), None)) is None:
        raise UserError("loader yielded no batch.")
    if isinstance(model, SegmenterAdapter):
        teacher: SegmenterAdapter = copy.deepcopy(model)
    else:
        teacher = SegmenterAdapter(copy.deepcopy(model), example_images=unpack_batch(first_batch)[0])
    dtype = next(teacher.parameters()).dtype
    frozen = {name for name, parameter in teacher.named_parameters() if not parameter.requires_grad}
    teacher.float().eval().requires_grad_(False)
    student = copy.deepcopy(teacher).requires_grad_()  # in evaluation mode throughout: BatchNorm's statistics stay
    student.expand_classifier(names)

    num_old_classes, num_classes = teacher.num_classes, student.num_classes
    if background_index not in (None, *range(num_old_classes)) or 0 <= ignore_index < num_classes:
        raise UserError(
            f"background_index must be None or an old class (0 to {num_old_classes - 1}), and ignore_index no class "
            f"(0 to {num_classes - 1}); got {background_index=} and {ignore_index=}."
        )
    # SGDKDDLoss divides its "kd" term by the number of old classes. `LOSS_WEIGHTS` holds for any number.
    criterion_weights = {name: weight for name, weight in weights.items() if name != "dice"}
    criterion_weights["kd"] *= num_old_classes
    criterion = SGDKDDLoss(num_old_classes, background_index, num_classes, weights=criterion_weights)
    unlabeled_index = num_classes if background_index is None else background_index
    labeled = BatchReader(loader, next(student.parameters()).device, num_classes, ignore_index, unlabeled_index)
    unlabeled = None if unlabeled_loader is None else replace(labeled, loader=unlabeled_loader, has_labels=False)
    validation = None if validation_loader is None else replace(labeled, loader=validation_loader)
    image_count, batch_count = validate_labels(labeled, names)
    for reader in filter(None, (unlabeled, validation)):
        for images, _ in reader.take_images(MAX_UNLABELED_IMAGES):
            if images.shape[1] != teacher.num_channels:
                raise UserError(f"images must have {teacher.num_channels} channels, got shape {tuple(images.shape)}.")

    def compute_losses(student: SegmenterAdapter, batch: Batch) -> LossDict:
        images, labels = batch
        output = student(images)
        output.logits = resize_logits(output.logits, labels.shape[1:])
        losses = criterion(output, teacher(images), labels)
        return losses | {"dice": weights["dice"] * compute_dice_loss(output.logits, labels, num_old_classes)}

    sources = [(labeled, image_count)]
    fit_new_outputs(student, teacher, sources, fit_iterations[0], background_index)

    criterion.fit_thresholds(teacher, labeled)
    if num_iterations is None:
        num_iterations = max(MIN_ITERATIONS, MIN_EPOCHS * batch_count)
    unlabeled_readers = [unlabeled, sample_rare_class_images(teacher, unlabeled)] if unlabeled else []
    batches = generate_training_batches(labeled, unlabeled_readers, num_old_classes, paste_probability)
    with tqdm(desc="add_classes", total=num_iterations, leave=False, file=sys.stdout, disable=not verbose) as bar:
        run_training_loop(
            student,
            compute_losses,
            build_optimizer(student, lr),
            batches,
            num_iterations,
            schedule=compute_warmup_decay,
            max_grad_norm=5,
            on_iteration=lambda *_: bar.update(),
        )
    if not torch.stack([parameter.isfinite().all() for parameter in student.parameters()]).all():
        raise UserError(f"Training diverged: the weights are not finite. Try a lower lr than {lr}.")

    for reader in unlabeled_readers:
        sources.append((reader, sum(len(images) for images, _ in reader.take_images(MAX_UNLABELED_IMAGES))))
    fit_new_outputs(student, teacher, sources, fit_iterations[1], background_index, image_fraction)
    if verbose:
        print(format_report(student, teacher, names, sources, validation))

    for name, parameter in student.named_parameters():
        parameter.requires_grad_(name not in frozen)
    return cast(Model, student.model.to(dtype))


def validate_labels(labeled: BatchReader, names: Sequence[str]) -> tuple[int, int]:
    """Check that each new class has pixels, and that others contrast with them. Return the image and batch counts."""
    pixel_counts = torch.zeros(labeled.num_classes + 1, dtype=torch.long)
    image_count = batch_count = 0
    for _, labels in labeled:
        pixel_counts += torch.bincount(labels[labels >= 0], minlength=len(pixel_counts)).cpu()
        image_count += len(labels)
        batch_count += 1
    first_new = labeled.num_classes - len(names)
    for index, name in enumerate(names, first_new):
        if not pixel_counts[index]:
            raise UserError(
                f"No pixel has label {index}, the index of {name!r}: new classes follow the model's {first_new} old "
                f"ones. The labels are {pixel_counts[:-1].nonzero().flatten().tolist()}."
            )
    if pixel_counts[first_new:-1].sum() == pixel_counts.sum():
        raise UserError(
            f"Every pixel is of a new class or has ignore_index={labeled.ignore_index}. Label the others as the "
            "background, or pass background_index=None if the model has no background class."
        )
    return image_count, batch_count


def build_optimizer(student: SegmenterAdapter, lr: float) -> torch.optim.Optimizer:
    """Return AdamW with one learning rate each for the backbone, the decoder (`lr`) and the classifiers."""
    factors = dict.fromkeys(student.parameters(), 1.0)
    for names, factor in ((student.backbone_modules, BACKBONE_LR_FACTOR), (student.classifiers, CLASSIFIER_LR_FACTOR)):
        for name in names:
            factors |= dict.fromkeys(student.model.get_submodule(name).parameters(), factor)
    groups = [
        {"params": [parameter for parameter in factors if factors[parameter] == factor], "lr": factor * lr}
        for factor in set(factors.values())
    ]
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)


def compute_dice_loss(logits: Tensor, labels: Tensor, num_old_classes: int) -> Tensor:
    """Return the new classes' mean soft Dice loss over a batch's known pixels. Small classes count as much as large."""
    probabilities = logits.softmax(1)[:, num_old_classes:] * (labels >= 0)[:, None]
    targets = labels[:, None] == torch.arange(num_old_classes, logits.shape[1], device=labels.device)[:, None, None]
    overlap = (probabilities * targets).sum((0, 2, 3))
    return 1 - ((2 * overlap + 1) / ((probabilities + targets).sum((0, 2, 3)) + 1)).mean()
