"""The text that a run prints beside its table of scores."""

from collections.abc import Sequence
from typing import Any

from csslib.metrics import list_step_scores

UNKNOWN_TRAINING_IMAGES_NOTE = (
    "Training images cannot be ruled out of these scores: some steps have no record of theirs."
)


def format_unlearned_classes(data: dict[str, Any]) -> str:
    """Name the classes in a manifest's `data` that had no training pixel; empty if there were none."""
    names = data.get("unlearned")
    return f"Not learned, as no training mask shows them: {', '.join(names)}." if names else ""


def describe_missed_classes(names: Sequence[str]) -> str:
    """Return the warning for classes, by their `names`, that a model does not find in their own training images."""
    return (
        f"Not learned: {', '.join(names)}. The model is right on under 1% of those labeled pixels, in the training "
        "images themselves. If the objects are small, crop the images closer, or train the first model with a smaller "
        "`tile` or a larger `size`. Otherwise label more of them."
    )


def format_extension_report(steps: list[dict[str, Any]], data: dict[str, Any]) -> str:
    """Describe what `extend` did in the last of `steps`, given the manifest's `data`; empty if it did not make it."""
    if steps and data.get("copied_steps") == len(steps):
        return (
            "Nothing was learned: the run had already been trained on all these images with these labels. "
            "This run is a copy of it, so no pixel moved and nothing was forgotten."
        )
    if not steps or "extension" not in (step := steps[-1]):
        return ""
    extension = step["extension"]
    lines = _describe_trained_classes(step)
    if missed := extension.get("missed"):
        lines.append(describe_missed_classes(missed))
    if moved := extension.get("moved_by_class"):
        width = max(map(len, moved))
        lines.append("Each old class's pixels that moved to another class, in these images and in stored statistics:")
        for name, percentages in moved.items():
            cells = ("-" if value is None else f"{value:.1f}%" for value in percentages.values())
            lines.append(f"  {name:<{width}}" + "".join(f"{cell:>8}" for cell in cells))
    if extension["moved"] is not None:
        lines.append(
            f"Outside the new classes, the prediction changed on {extension['moved']:.1f}% of the held-out pixels."
        )
    lines += _describe_forgetting(extension["forgetting"], list_step_scores(steps)[-1].get("background"))
    return "\n".join([*lines, format_unlearned_classes(data)]).rstrip()


def _describe_trained_classes(step: dict[str, Any]) -> list[str]:
    improved = step["extension"].get("improved", {})
    names = [*step["classes"], *improved]
    if not step["val_images"]:
        learned = [name for name in names or ["the background"] if name not in step["extension"].get("missed", ())]
        images = f"{step['train_images']} image{'s' * (step['train_images'] != 1)}"
        action = f"Learned {', '.join(learned)} from" if learned else "Trained on"
        return [f"{action} {images}. None is held out, so there is no score."]
    lines = []
    for name in names:
        before, after = improved[name].values() if name in improved else (None, step["iou"][name])
        change = "" if before is None else f"from {before:.1f} to "
        if after is None:
            lines.append(f"{name}: in no held-out image")
        else:
            lines.append(f"{name}: {change}{after:.1f} IoU on {step['val_images']} held-out images")
    return lines


def _describe_forgetting(forgetting: dict[str, Any] | None, background_iou: float | None) -> list[str]:
    if not forgetting:
        return ["True forgetting cannot be measured without labeled images of the old classes: give them as old_data."]
    if forgetting["before"] is None:
        lines = ["No image of the old data that could be scored shows an old class."]
    else:
        lines = ["On the old data, the old classes went from {before:.1f} to {after:.1f} mIoU.".format(**forgetting)]
    if forgetting.get("left_out"):
        lines.append("That is on {val_images} images, leaving out {left_out} for training.".format(**forgetting))
    if background_iou is not None:
        before = forgetting.get("background_before")
        change = "is" if before is None else f"went from {before:.1f} to"
        lines.append(f"There, the background's IoU {change} {background_iou:.1f}.")
    if forgetting.get("may_include_training_photos"):
        lines.append(UNKNOWN_TRAINING_IMAGES_NOTE)
    return lines + [f"It also labels {name}, which scores {iou:.1f} IoU." for name, iou in forgetting["new"].items()]


def format_edit_report(steps: list[dict[str, Any]]) -> str:
    """Describe what `edit` changed in the last of `steps`; empty if it did not make it."""
    if not steps or "edit" not in steps[-1]:
        return ""
    edit = steps[-1]["edit"]
    lines = [f"Renamed {old} to {new}." for old, new in edit["rename"].items()]
    lines += [f"Merged {', '.join(parts)} into {name}." for name, parts in edit["merge"].items()]
    lines += [f"Removed {name}." for name in edit["remove"]]
    if edit["merge"] or edit["remove"]:
        lines.append("The edited model has no scores yet: `evaluate` gives them.")
    return "\n".join(lines)
