"""The table that `add_classes` prints: how each class's IoU changed."""

from collections.abc import Sequence
from itertools import chain

import torch

from csslib.adaptation.adapter import SegmenterAdapter
from csslib.adaptation.batches import BatchReader
from csslib.losses.objective import resize_logits
from csslib.metrics import class_iou, confusion_matrix

MIN_CONFUSED_FRACTION = 0.1  # of a new class's pixels, at which an old class is reported as similar to it


@torch.no_grad()
def format_report(
    student: SegmenterAdapter,
    teacher: SegmenterAdapter,
    names: Sequence[str],
    sources: Sequence[tuple[BatchReader, int]],
    validation: BatchReader | None,
) -> str:
    """Return a table of each class's IoU before and after. Old classes are scored outside the new classes' pixels."""
    num_old_classes, num_classes = teacher.num_classes, student.num_classes
    confusion = torch.zeros(2, num_classes, num_classes, dtype=torch.long)
    for images, labels in validation or chain.from_iterable(reader.take_images(count) for reader, count in sources):
        masks = [resize_logits(network(images).logits, labels.shape[1:]).argmax(1) for network in (teacher, student)]
        if validation:
            truth = labels.masked_fill(labels == num_classes, -1)
        else:
            truth = torch.where((labels >= num_old_classes) & (labels < num_classes), labels, masks[0])
        confusion += torch.stack([confusion_matrix(mask, truth, num_classes) for mask in masks]).cpu()
    scores = class_iou(confusion[1].numpy())
    taken = confusion[0, num_old_classes:] / confusion[0, num_old_classes:].sum(1, keepdim=True).clamp(min=1)
    confusion[:, num_old_classes:] = 0
    before, after = (class_iou(counts.numpy()) for counts in confusion)

    reference = "the validation labels" if validation else "the old model's masks and new labels, on training images"
    lines = [f"IoU against {reference}:"]
    class_names = [*student.get_class_names()[:num_old_classes], *names]
    for index, name in enumerate(class_names):
        if scores[index] is None:
            text = "not measured: no image shows it, so it may be lost"
        elif index < num_old_classes:
            text = f"{before[index]:5.1f} -> {after[index]:5.1f}"
        else:
            text = f"  new -> {scores[index]:5.1f}"
        lines.append(f"  {name:<20} {text}")
    if validation is None and len(sources) == 1:  # the scores above come from the new classes' images alone
        taken[:, sources[0][0].unlabeled_index : sources[0][0].unlabeled_index + 1] = 0
        for new_index, old_index in (taken >= MIN_CONFUSED_FRACTION).nonzero().tolist():
            lines.append(
                f"Warning: the old model predicted {class_names[old_index]!r} on {taken[new_index, old_index]:.0%} of "
                f"the pixels of {names[new_index]!r}, so it may lose more on other images. Pass unlabeled_loader."
            )
    return "\n".join(lines)
