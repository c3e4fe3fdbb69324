"""Presets set the scale, and recipes how later steps are optimized."""

from typing import Any

from csslib.config import Config, validate
from csslib.errors import UserError
from csslib.methods import Method
from csslib.model.build import DINOV2_S, get_normalization_settings, validate_backbone
from csslib.model.network import Architecture, is_transformer

VIT_PRESET: dict[str, Any] = {
    "backbone": DINOV2_S,
    "crop": 0,
    "batch_size": 8,
    "optimiser": "adamw",
    "warmup": 400,
    "iterations": 20,
    "later_iterations": 15,
    "lr": 1e-4,
    "encoder_lr": 1e-5,
    "later_lr": 1e-5,
}
PRESETS: dict[str, dict[str, Any]] = {
    "demo": {
        "backbone": "tiny",
        "pretrained": False,
        "output_stride": 4,
        "size": 64,
        "crop": 64,
        "batch_size": 16,
        "iterations": 700,
        "later_iterations": 100,
        "lr": 0.1,
        "later_lr": 0.01,
    },
    "vit": VIT_PRESET,
    "large": VIT_PRESET | {"size": 448, "iterations": 120},
    "laptop": {"iterations": 1000, "later_iterations": 100, "lr": 0.05, "encoder_lr": 0.005},  # and Config's defaults
    "paper": {
        "backbone": "resnet101",
        "size": 512,
        "tile": False,
        "crop": 512,
        "keep_aspect": True,
        "loss_stride": 1,
        "batch_size": 24,
        "epochs": 30,
        "lr": 0.02,
        "scoring": "crop",
    },
}
RECIPES: dict[str, dict[str, Any]] = {
    "stable": {"freeze_statistics": True, "clip": 5, "later_warmup": 150, "realign": 150, "kd_on_new": False},
    "published": {"freeze_statistics": False, "clip": 0},
}
# Under `stable`, warm-up teaches the new classes, so a pretrained backbone needs few iterations at a low rate.
STABLE_PRESETS: dict[str, dict[str, Any]] = {
    "vit": {"prior": 0.5},
    "large": {"prior": 0.5},
    "laptop": {"prior": 0.2, "later_lr": 1e-4, "later_iterations": 25},
}
TASKS = {"shapes": "5-1", "underwater": "4-1"}


def apply_presets(user_config: Config, dataset_name: str, method: type[Method]) -> Config:
    """Fill in the settings that the user left out: from the preset, then the recipe, then the method's defaults.

    Args:
        user_config: The user's settings, which take precedence.
        dataset_name: The dataset's `kind`, such as "voc" or "folder".
        method: The method's class.

    Returns:
        The complete settings, as an instance of the method's settings model.
    """
    settings_model = method.get_settings_model()
    user_settings = user_config.model_dump(exclude_unset=True)
    preset = user_settings.setdefault("preset", _choose_default_preset(user_settings, dataset_name, method))
    recipe = user_settings.setdefault("recipe", "published" if preset == "paper" else "stable")
    defaults = PRESETS[preset] | RECIPES[recipe]
    if recipe == "stable":
        defaults |= STABLE_PRESETS.get(preset, {})
        later_lr = user_settings.get("later_lr") or defaults.get("later_lr", Config().later_lr)
        defaults["later_classifier_lr"] = 10 * later_lr
    elif "batch_size" in user_settings:  # unscaled, the later rate makes a small batch forget
        batch_ratio = user_settings["batch_size"] / defaults.get("batch_size", Config().batch_size)
        defaults["later_lr"] = batch_ratio * defaults.get("later_lr", Config().later_lr)
    if dataset_name in TASKS:
        defaults["task"] = TASKS[dataset_name]
    if (preset, dataset_name) == ("paper", "ade"):
        defaults["epochs"] = 60
    if "backbone" in user_settings:
        defaults["pretrained"] = user_settings["backbone"] != "tiny"
        defaults["output_stride"] = 4 if user_settings["backbone"] == "tiny" else 16
    defaults = {name: value for name, value in defaults.items() if name in settings_model.model_fields}
    defaults |= method.defaults(validate(defaults | user_settings, settings_model), dataset_name)
    weights = defaults.get("weights", {})
    if unknown := sorted(user_config.weights.keys() - weights.keys()):
        raise UserError(
            f"{user_config.method} has no weight named {unknown[0]!r}. Its weights: {', '.join(weights) or 'none'}."
        )
    config = validate(defaults | user_settings | {"weights": weights | user_config.weights}, settings_model)
    validate_backbone(config.backbone)
    normalization = get_normalization_settings(config.backbone)
    config = config.replace(**{name: normalization[name] for name in normalization.keys() - config.model_fields_set})
    _validate_network_settings(config, architecture(config, method).head)
    return config


def _validate_network_settings(config: Config, head: str) -> None:
    if config.rc and head != "deeplab":
        raise UserError(f"rc=True needs a trained ResNet's convolutions, so it cannot go with a {head} model.")
    if head == "vit" and config.crop not in (0, config.size):
        raise UserError(f"A transformer sees one size: give crop={config.size} to augment, or crop=0, or preset=vit.")
    if config.backbone == "tiny" and config.pretrained:
        raise UserError("The tiny backbone has no pretrained weights. Leave `pretrained` out.")


def _choose_default_preset(user_settings: dict[str, Any], dataset_name: str, method: type[Method]) -> str:
    """Return the preset that suits the backbone, if one is given; and otherwise the data and the other settings."""
    if is_transformer(user_settings.get("backbone", "")) and method.head is None:
        return "vit"
    if dataset_name == "shapes":
        return "demo"
    implies_cnn = user_settings.keys() & {"backbone", "output_stride", "crop"} or user_settings.get("rc")
    return "laptop" if implies_cnn or user_settings.get("recipe") == "published" or method.head else "vit"


def architecture(config: Config, method: type[Method]) -> Architecture:
    """Return the description of the network that `config` and `method` specify."""
    parts = [method, *(plugin for plugin in method.plugins if plugin.is_on(config))]
    rule = next((part.rule for part in parts if part.rule != Method.rule), Method.rule)
    head = method.head or ("vit" if is_transformer(config.backbone) else "deeplab")
    image_options = {name: value for name, value in config.values("photo").items() if value is not None}
    return Architecture(
        head,
        config.backbone,
        config.size,
        config.output_stride,
        config.rc,
        rule,
        image_options,
        tile=config.tile if isinstance(config.tile, int) and config.tile else None,
        mean=tuple(config.photo_mean),
        std=tuple(config.photo_std),
    )
