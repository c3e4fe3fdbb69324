"""The settings that every run has, for Python, the command line and papermill. Imports no torch."""

import json
import re
from collections.abc import Collection, Mapping
from os import PathLike, curdir, fspath, path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from csslib.errors import UserError, describe_unknown_name

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_ITERATIONS = 10**15
TRANSFORMER_PRESETS = ("vit", "large")

Tag = Literal[
    "place",  # a path or a stopping point, which is no part of a run's identity
    "machine",  # decides how a run is computed; the run may resume under other values
    "folder",  # an option of the directory reader
    "photo",  # a reader option for pixel values, which the model keeps for every later use
    "network",  # fixed once step 0 is trained
    "step 0",  # otherwise decides step 0, which runs share when they agree on these
    "gradient",  # acts only where a network is trained by gradient descent
    "later",  # acts only in the steps after step 0
    "inherited",  # `extend` takes it from the parent run
    "extend",  # `extend` accepts it
    "paper",  # part of the paper's protocol, so a run lists where it differs
    "list",  # one value is a list or a mapping, so a sweep does not expand it
]


def _parse_collection(value: object) -> object:
    """Parse a list or a mapping that a shell or papermill passed as text: "(8,4,2)", "a,b", "kd=30,sgd=1" or JSON."""
    if not isinstance(value, str):
        return _convert_path(value)
    text = value.strip()
    if text.startswith(("{", '["')):
        return json.loads(text)
    if enclosed := re.fullmatch(r"\(((?:[^()]|\([^()]*\))*)\)|\[((?:[^][]|\[[^][]*\])*)\]", text):
        text = enclosed[1] or enclosed[2] or ""
    parts = re.findall(r"(?:\([^()]*\)|\[[^][]*\]|[^,])+", text)  # a comma in brackets belongs to its item
    items = [re.sub(r"""^(['"])(.*)\1$""", r"\2", part.strip()) for part in parts if part.strip()]
    return dict(item.split("=", 1) for item in items) if items and all("=" in item for item in items) else items


def _parse_class_names(value: object) -> object:
    """A path stays a path, even if no file is there. A name may hold a slash, as "tree/bush" does."""
    is_path = isinstance(value, str) and re.search(r"(?i)\.([ct]sv|txt|json|ya?ml|names|xml|xlsx)$|^[.~]*[/\\]", value)
    is_file = isinstance(value, str) and path.isfile(value)  # noqa: PTH113 (Path.is_file raises on a long list)
    return value if is_path or is_file else _parse_collection(value)


def _parse_bands(value: object) -> object:
    return [value] if isinstance(value, int) else _parse_collection(value)


def _format_color(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _convert_path(value: object) -> object:
    return fspath(value) if isinstance(value, PathLike) else value


def _convert_data_path(value: object) -> object:
    """A Path is a directory, even if it has a built-in dataset's name: Path("voc") becomes "./voc"."""
    text = _convert_path(value)
    is_bare_name = isinstance(value, PathLike) and isinstance(text, str) and text.isalnum()
    return f"{curdir}/{text}" if is_bare_name else text


Listed = BeforeValidator(_parse_collection)
PathText = Annotated[str, BeforeValidator(_convert_path)]
IdOrName = Annotated[int | str, Field(union_mode="left_to_right")]
Switch = Annotated[bool | Literal["auto"], Field(union_mode="left_to_right")]


def option(default: Any, description: str, *tags: Tag, **limits: Any) -> Any:
    """Declare a field of `Config`, or of a method's or plugin's `Settings`.

    Args:
        default: The value when no preset, recipe, method or user gives another.
        description: One line, shown by `--help` and `help(csslib.train)`.
        tags: The groups that the field belongs to; see `Tag`.
        limits: pydantic's constraints, such as `ge=0`.

    Returns:
        A pydantic field.
    """
    return Field(default=default, description=description, json_schema_extra={"tags": list(tags)}, **limits)


def get_tags(field: FieldInfo) -> set[Tag]:
    """Return the tags that `field` was declared with."""
    return set(cast(dict[str, list[Tag]], field.json_schema_extra or {}).get("tags", ()))


class _SettingsGroup(BaseModel):
    """A subclass's `tags` keyword is added to each field that it declares."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def __init_subclass__(cls, tags: Collection[Tag] = (), **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for field in vars(cls).values():
            if tags and isinstance(field, FieldInfo):
                field.json_schema_extra["tags"].extend(tags)  # type: ignore[index, union-attr]


class _TaskSettings(_SettingsGroup):
    data: Annotated[str, BeforeValidator(_convert_data_path)] = option(
        "shapes",
        "shapes, underwater, voc, ade, or a labeled directory; in Python, also a pair of torch Datasets",
        "place",
    )
    task: str | None = option(
        None, "A-B: A classes first, then B a step. None is one step, but 5-1 on shapes and 4-1 on underwater"
    )
    setting: Literal["overlapped", "disjoint"] = option("overlapped", "whether a step's images may show future classes")
    order: Annotated[list[IdOrName], Listed] | None = option(
        None, "all classes in learning order, by id or name; or one of VOC's orders A to E", "paper", "list"
    )
    method: str = option(
        "sgd_kdd", "a method's name, or a subclass of Method; ridge for plain training on your own data", "extend"
    )
    preset: Literal["demo", "vit", "large", "laptop", "paper"] = option(
        "vit", "the scale: demo for shapes; otherwise vit, but laptop where other settings need a ResNet", "inherited"
    )
    recipe: Literal["stable", "published"] = option(
        "stable",
        "later steps' optimization: published for the paper preset, else stable",
        "gradient",
        "extend",
        "paper",
    )
    seed: int = option(0, "seeds the weights, the image order and the crops", "step 0", "extend", ge=0, lt=2**31)
    pretrained: Annotated[bool | PathText, Field(union_mode="left_to_right")] = option(
        True, "whether to download the backbone's weights, or the path of a file that holds them", "step 0", "paper"
    )
    batch_size: int = option(
        12, "images per iteration, over all processes", "step 0", "inherited", "extend", "paper", ge=1, le=4096
    )
    weights: Annotated[dict[str, Annotated[float, Field(ge=0)]], Listed] = option(
        {}, "loss weights by term, such as kd=30,sgd=3,kdd=0", "gradient", "extend", "list"
    )
    max_photos: int | None = option(None, "the limit on each later step's training images", "later", "paper", ge=1)
    holdout: float = option(
        0, "hold out this fraction of the training images and score on it, for tuning", "paper", ge=0, lt=1
    )
    scoring: Literal["whole", "crop"] = option(
        "whole", "score whole images at their own size, or the references' center crop", "paper"
    )

    @field_validator("task", mode="before")
    @classmethod
    def _validate_task(cls, task: object) -> object:
        if task is not None and not (isinstance(task, str) and re.fullmatch(r"[1-9][0-9]{0,3}-[1-9][0-9]{0,3}", task)):
            raise ValueError("a task is two class counts with a hyphen, such as 15-1 (papermill reads 15_1 as 151)")
        return task


class _OutputSettings(_SettingsGroup, tags=["place"]):
    out: PathText | None = option(
        None, "the run directory. In Python, None picks one under $CSSLIB_RUNS and shares step 0 there"
    )
    base: PathText | None = option(None, "a run whose step 0 is reused")
    overwrite: bool = option(False, "replace the run in `out`, if there is one", "extend")
    last_step: int | None = option(None, "stop after this step; run again without it to continue", ge=0)


class _DirectorySettings(_SettingsGroup, tags=["folder"]):
    class_names: Annotated[list[str] | dict[int, str] | str, BeforeValidator(_parse_class_names)] | None = option(
        None, "names by id, or a file of them, where the data has none", "list"
    )
    background: IdOrName | None = option(
        None, "the background's id or name, transparent, unannotated, or none; by default the class named so"
    )
    ignore: Annotated[IdOrName, BeforeValidator(_format_color)] | None = option(
        None, "unlabeled pixels' id, name or color (r,g,b), transparent, unannotated, or none; by default 255"
    )
    images: PathText | None = option(None, "the images' directory, for an unusual layout")
    masks: PathText | None = option(
        None, "the labels' directory or file, or a pattern such as gt/*_ids.png, for an unusual layout"
    )
    masks_hold: Literal["ids", "objects"] | None = option(
        None, "where ambiguous: class ids, whatever their colors; or objects, numbered or drawn as rectangles"
    )
    bands: Annotated[list[int], BeforeValidator(_parse_bands)] | None = option(
        None, "the images' bands to use as red, green and blue, from 1; or one, as gray", "photo", "list"
    )
    photo_range: Annotated[list[float], Listed] | None = option(
        None, "black and white in 16-bit or float images, as 0,4095; by default the data's", "photo", "list"
    )

    @field_validator("bands")
    @classmethod
    def _validate_bands(cls, bands: list[int] | None) -> list[int] | None:
        if bands is not None and (len(bands) not in (1, 3) or min(bands) < 1):
            raise ValueError("name three bands or one, counted from 1, such as 4,1,2")
        return bands

    @field_validator("photo_range")
    @classmethod
    def _validate_intensity_range(cls, limits: list[float] | None) -> list[float] | None:
        if limits is not None and (len(limits) != 2 or limits[0] >= limits[1]):
            raise ValueError("give black's value and then white's, such as 0,4095")
        return limits


class _NetworkSettings(_SettingsGroup, tags=["network"]):
    backbone: str = option("resnet18", "tiny, or any timm backbone, such as resnet50, convnext_tiny or DINOv2", "paper")
    output_stride: Literal[2, 4, 8, 16, 32] = option(16, "image pixels per feature pixel, along one axis", "paper")
    size: int = option(224, "images are resized to size×size for prediction", "paper", ge=16, le=2048)
    tile: Annotated[bool | Literal["auto"] | int, Field(union_mode="left_to_right")] = option(
        "auto",
        "process images in tiles of this size, or false; auto tiles if a class is too narrow",
        "paper",
    )
    photo_mean: Annotated[list[float], Listed] = option(
        list(IMAGENET_MEAN), "subtracted from red, green and blue in 0..1; by default the weights' own", "list"
    )
    photo_std: Annotated[list[Annotated[float, Field(gt=0)]], Listed] = option(
        list(IMAGENET_STD), "divides red, green and blue after that; by default the weights' own", "list"
    )
    rc: bool = option(False, "add RCIL's representation compensation module")

    @field_validator("output_stride", mode="before")
    @classmethod
    def _parse_output_stride(cls, stride: object) -> object:
        return int(stride) if isinstance(stride, str) else stride

    @field_validator("tile")
    @classmethod
    def _validate_tile(cls, tile: bool | str | int) -> bool | str | int:
        if tile is not False and isinstance(tile, int) and not 32 <= tile <= 2**16:
            raise ValueError("give auto, false, or a side of 32 to 65536 pixels")
        return tile

    @field_validator("photo_mean", "photo_std")
    @classmethod
    def _validate_channel_count(cls, values: list[float]) -> list[float]:
        if len(values) != 3:
            raise ValueError("give three numbers, for red, green and blue")
        return values


class _OptimizationSettings(_SettingsGroup, tags=["gradient", "step 0", "paper"]):
    crop: int = option(192, "the training crops' size; 0 for whole images, unaugmented", "inherited", ge=0, le=2048)
    keep_aspect: bool = option(False, "keep an image's aspect ratio when cropping, as the references do")
    loss_stride: int = option(2, "pixel losses are computed at 1/loss_stride of the crop", "inherited", ge=1, le=16)
    epochs: int = option(
        50, "passes over a step's images, unless iterations end first", "inherited", "extend", ge=1, le=MAX_ITERATIONS
    )
    iterations: int | None = option(None, "the limit on a step's iterations", "inherited", ge=1, le=MAX_ITERATIONS)
    optimiser: Literal["sgd", "adamw"] = option("sgd", "SGD with momentum, or AdamW", "inherited")
    lr: float = option(0.01, "step 0's learning rate", gt=0)
    encoder_lr: float | None = option(None, "step 0's learning rate for the backbone, if it differs", ge=0)

    @field_validator("crop")
    @classmethod
    def _validate_crop(cls, crop: int) -> int:
        if 0 < crop < 16:
            raise ValueError("a crop is at least 16 pixels wide")
        return crop


class _LaterStepSettings(_SettingsGroup, tags=["gradient", "later", "paper"]):
    later_iterations: int | None = option(
        None, "the limit on a later step's iterations, for each new class", "extend", ge=1, le=MAX_ITERATIONS
    )
    later_lr: float = option(0.001, "later steps' learning rate", "extend", ge=0)
    later_encoder_lr: float | None = option(None, "later steps' backbone learning rate, if it differs", "extend", ge=0)
    later_classifier_lr: float | None = option(
        None, "later steps' classifier learning rate, if it differs", "extend", gt=0
    )
    freeze_statistics: bool = option(True, "keep BatchNorm's statistics fixed after step 0")
    clip: float = option(5, "the limit on the gradient's norm in later steps; 0 for none", ge=0)


class _MachineSettings(_SettingsGroup, tags=["machine"]):
    device: Literal["auto", "cpu", "cuda", "mps"] = option("auto", "the device to train on", "extend")
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "auto is bfloat16 where the hardware has it", "extend"
    )
    channels_last: bool = option(True, "keep feature maps in the memory layout that is fastest on CPUs and GPUs")
    winograd: bool = option(True, "on a CPU in float32, compute wide 3×3 convolutions with fewer multiplications")
    compile: Switch = option("auto", "auto compiles on CUDA when the run is long enough to gain from it")
    cuda_graphs: bool = option(True, "on one GPU, capture an iteration once and replay it")
    checkpointing: Switch = option("auto", "recompute activations to save memory; auto does when the GPU is too small")
    workers: int | None = option(
        None, "loader processes or threads; by default none, unless a GPU would wait for them", ge=0
    )
    processes: int = option(1, "train on this many GPUs (or CPU processes) of this machine, through torchrun", ge=1)


class Config(
    _MachineSettings,  # pydantic orders fields from the last base to the first
    _LaterStepSettings,
    _OptimizationSettings,
    _NetworkSettings,
    _DirectorySettings,
    _OutputSettings,
    _TaskSettings,
):
    """A run's settings. Each method and plugin adds its own in a subclass, and `resolve_config` fills them in."""

    @classmethod
    def names(cls, *tags: Tag) -> list[str]:
        """Return the names of the settings that have any of `tags`."""
        return [name for name, field in cls.model_fields.items() if get_tags(field).intersection(tags)]

    def values(self, *tags: Tag) -> dict[str, Any]:
        """Return the settings that have any of `tags`, as a run records them."""
        return self.model_dump(mode="json", include=set(self.names(*tags)))

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with `changes`. A value of None is set, unlike in `validate`."""
        return _build_config(self.model_dump(exclude_unset=True) | changes, type(self))

    def unset(self, *names: str) -> Self:
        """Return a copy in which the settings in `names` were never given."""
        return _build_config(self.model_dump(exclude_unset=True, exclude=set(names)), type(self))


def validate(settings: Mapping[str, Any], model: type[Config] = Config) -> Config:
    """Build a config, or raise one UserError that names every invalid setting.

    Args:
        settings: Values, or text for them, by name. None counts as not given.
        model: `Config`, or a method's subclass of it.

    Returns:
        An instance of `model`.
    """
    return _build_config({name: value for name, value in settings.items() if value is not None}, model)


def describe_unknown_settings(names: Collection[str], known_names: Collection[str]) -> list[str]:
    """Return an error message for each of `names` that is not among `known_names`."""
    return [describe_unknown_name("setting", name, known_names) for name in names if name not in known_names]


def _build_config[C: Config](settings: Mapping[str, Any], config_type: type[C]) -> C:
    errors = describe_unknown_settings(settings, config_type.model_fields)
    try:
        config = config_type(**{name: value for name, value in settings.items() if name in config_type.model_fields})
    except ValidationError as error:
        reasons = {str(e["loc"][0]): e["msg"].removeprefix("Value error, ") for e in reversed(error.errors())}
        errors += [f"{name}={settings[name]!r}: {reason}." for name, reason in reasons.items()]
    if errors:
        raise UserError("\n".join(errors))
    return config
