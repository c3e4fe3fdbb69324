"""timm models with pretrained weights, from the Hugging Face cache, the hub or a user's checkpoint."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from timm.models import PretrainedCfg, load_state_dict
from torch import Tensor
from torch.overrides import TorchFunctionMode

from csslib.errors import UserError

# torchvision's weights, as in the field's ResNet results; any other timm tag can be given in full.
DEFAULT_TAGS = {name: f"{name}.tv_in1k" for name in ("resnet18", "resnet34", "resnet50", "resnet101")}
HEAD_PREFIXES = ("head.", "fc_norm.", "attn_pool.")  # classification layers that no encoder runs


def get_pretrained_config(backbone: str) -> PretrainedCfg:
    """Return timm's description of `backbone`'s weights: the default ones if the name has no tag."""
    try:
        return timm.get_pretrained_cfg(DEFAULT_TAGS.get(backbone, backbone)) or PretrainedCfg()
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(f"{backbone.partition('.')[0]}.*")) or "none"
        raise UserError(f"Unknown backbone {backbone!r}. timm has these weights for it: {known}.") from error


def create_timm_model(backbone: str, pretrained: bool | str, **options: Any) -> Any:
    """Create a timm model with no classifier.

    Args:
        backbone: A timm model name, with an optional weights tag.
        pretrained: Whether to load timm's weights, which need no request once cached; or the path of a checkpoint.
            Its keys may have a prefix, such as "encoder.", and must cover every weight of the backbone.
        options: Passed to `timm.create_model`.

    Returns:
        The model, whose class and attributes depend on `backbone`.
    """
    config = get_pretrained_config(backbone)
    name = DEFAULT_TAGS.get(backbone, backbone)
    is_user_file = isinstance(pretrained, str)
    file = Path(pretrained).expanduser() if isinstance(pretrained, str) else _find_cached_weights(config)
    overlay: dict[str, object] = {}
    if file:  # timm's custom loader, which some ViTs ask for, reads only their original .npz
        overlay = {"file": str(file), "custom_load": file.suffix == ".npz"}
    try:
        if is_user_file and not overlay["custom_load"]:
            overlay["state_dict"] = _strip_key_prefix(load_state_dict(str(file)), name)
        with _CopyRecorder() as recorder:
            model = timm.create_model(name, bool(pretrained), pretrained_cfg_overlay=overlay, num_classes=0, **options)
    except UserError:
        raise
    except Exception as error:  # the hub, the file system, the loaders and the models share no base class
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if not pretrained:
            raise UserError(f"timm cannot build backbone {backbone!r} with {options}: {cause}") from error
        raise UserError(
            f"Could not load the pretrained weights of {name}: {cause}\n"
            f'{_format_download_advice(config)} With no network, data="shapes" needs no download.'
        ) from error
    weights = {key: weight for key, weight in model.state_dict(keep_vars=True).items() if weight.is_floating_point()}
    missing = [key for key in weights if id(weights[key]) not in recorder.targets and not key.startswith(HEAD_PREFIXES)]
    if is_user_file and missing:
        raise UserError(
            f"pretrained={pretrained!r} lacks {len(missing)} of the {len(weights)} tensors of {backbone}, such as "
            f"{missing[0]!r}. Give a checkpoint of this backbone with timm's key names, or the backbone that it is for."
        )
    return model


class _CopyRecorder(TorchFunctionMode):
    """Records the tensors that are copied into. timm loads weights non-strictly, and only logs the missing keys."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: dict[int, Tensor] = {}  # by id, which holding the tensor keeps unique

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.copy_:
            self.targets[id(args[0])] = args[0]
        return function(*args, **kwargs or {})


def _find_cached_weights(config: PretrainedCfg) -> Path | None:
    """Return the file of these weights in the Hugging Face cache, if it is there."""
    if not config.hf_hub_id:
        return None
    filename = config.hf_hub_filename or "pytorch_model.bin"
    for candidate in (filename.replace("pytorch_model.bin", "model.safetensors"), filename):
        if isinstance(path := try_to_load_from_cache(config.hf_hub_id, candidate), str):
            return Path(path)
    return None


def _strip_key_prefix(checkpoint: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Return the tensors under the prefix that holds most of model `name`'s keys; with none, `checkpoint` itself."""
    with torch.device("meta"):
        expected: Collection[str] = timm.create_model(name, num_classes=0).state_dict().keys()
    tensors = dict(_flatten_checkpoint(checkpoint))
    counts = Counter(
        key[:start]
        for key in tensors
        for start in range(len(key))
        if (start == 0 or key[start - 1] == ".") and key[start:] in expected
    )
    prefixes = [prefix for prefix, count in counts.items() if count > len(expected) / 2]
    if len(prefixes) > 1:
        raise UserError(
            f"The `pretrained` checkpoint holds {name} under several prefixes: {prefixes}. Save only one of them."
        )
    if not prefixes:  # timm converts the key names of several original releases
        return checkpoint
    return {key.removeprefix(prefixes[0]): tensor for key, tensor in tensors.items() if key.startswith(prefixes[0])}


def _flatten_checkpoint(checkpoint: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of nested mappings, with their keys joined by dots."""
    for key, value in checkpoint.items():
        if isinstance(value, Mapping):
            yield from _flatten_checkpoint(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def _format_download_advice(config: PretrainedCfg) -> str:
    url = config.url
    if config.hf_hub_id:
        url = f"https://huggingface.co/{config.hf_hub_id}/resolve/main/{config.hf_hub_filename or 'model.safetensors'}"
    if not url:
        return "timm has none for it: give pretrained=false, or the path of a checkpoint."
    return f"Download {url} and give its path as `pretrained`."
