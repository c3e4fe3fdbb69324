"""From a user's settings to a complete config. Only `read_resumable_manifest` reads a run directory."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from csslib.config import Config, describe_unknown_settings, validate
from csslib.data.sources import BUILT_IN
from csslib.errors import UserError
from csslib.methods import METHODS, Method
from csslib.methods.registry import find_method, find_methods_using, get_all_settings
from csslib.model.network import is_transformer
from csslib.presets import apply_presets
from csslib.runs.files import flatten_weights, has_saved_output
from csslib.runs.identity import NON_IDENTITY_TAGS
from csslib.runs.run import read_run

INHERITED_FROM_BASE = ("preset", "tile", "photo_mean", "photo_std")


def parse_settings(
    settings: Mapping[str, Any], base_settings: Mapping[str, Any] | None = None
) -> tuple[Config, type[Method]]:
    """Validate a user's settings against their method's.

    Args:
        settings: The keywords of `train`. None counts as not given. `method` is a name or a subclass of Method.
        base_settings: The settings of the `base` run, which supply `INHERITED_FROM_BASE`.

    Returns:
        A config whose `model_fields_set` holds only what was given or inherited, and the method's class.
    """
    method_name, method = find_method("ridge" if _is_plain_training(settings) else settings.get("method"))
    config_type = method.get_settings_model()
    if errors := describe_unknown_settings(settings, get_all_settings() | config_type.model_fields):
        raise UserError("\n".join(errors))
    given = _drop_none(settings)
    if foreign := [name for name in given if name not in config_type.model_fields]:
        users = ", ".join(find_methods_using(foreign[0]))
        raise UserError(f"{method_name} does not use {foreign[0]}: leave it out. It is for {users}.")
    inherited = {name: (base_settings or {}).get(name) for name in INHERITED_FROM_BASE}
    return validate(inherited | given | {"method": method_name}, config_type), method


def resolve_config(user_config: Config, method: type[Method], dataset_name: str, steps: range | None = None) -> Config:
    """Fill in the preset's, the recipe's and the method's defaults, and reject a setting that would have no effect.

    Args:
        user_config: From `parse_settings`.
        method: The method's class.
        dataset_name: The dataset's `kind`.
        steps: The indices of the steps to train, if they are not all of the task's.

    Returns:
        The complete config.
    """
    config = apply_presets(user_config, dataset_name, method)
    for name, reason in find_unused_settings(config, method, steps).items():
        if name in user_config.model_fields_set:
            defaults = apply_presets(user_config.unset(name), dataset_name, method)
            if getattr(defaults, name) != getattr(config, name):
                raise UserError(f"{name} would have no effect, since {reason}. Leave it out.")
    return config


def find_unused_settings(config: Config, method: type[Method], steps: range | None = None) -> dict[str, str]:
    """Return the reason, by name, for each setting that cannot affect a run of `method` over `steps`."""
    unused = {
        name: reason for part in (method, *method.plugins) for name, reason in part.get_unused_settings(config).items()
    }
    if is_transformer(config.backbone):
        unused["freeze_statistics"] = "a transformer has no BatchNorm"
        if not steps:
            unused["output_stride"] = "a transformer's stride is its patch size"
    if not config.crop:
        unused["keep_aspect"] = "crop is 0"
    if steps and 1 not in steps:
        unused["balance"] = "it acts only as step 1 starts"
    if not steps and (method.trains_jointly or not config.task):
        unused |= dict.fromkeys(config.names("later"), "this run has no step after step 0")
    if method.head:
        unused |= dict.fromkeys(config.names("gradient"), f"{config.method} does not train by gradient descent")
    return unused


def list_user_settings(user_config: Config, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names in `settings` that decide the result. Each loss weight counts on its own, as `weights.kd`."""
    names = _drop_none(settings).keys() - set(user_config.names(*NON_IDENTITY_TAGS))
    return tuple(flatten_weights(user_config.model_dump(include=names)))


def read_resumable_manifest(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return config.json of the run in `settings["out"]`; None if it has saved nothing or is to be overwritten."""
    config = validate({name: settings.get(name) for name in ("out", "overwrite")})
    if config.out is None or config.overwrite or not has_saved_output(Path(config.out).expanduser()):
        return None
    return read_run(config.out).record


def restore_config(
    settings: Mapping[str, Any], manifest: Mapping[str, Any] | None, inherited: Mapping[str, Any] | None = None
) -> tuple[Config, type[Method]] | None:
    """Let the command that started a run resume it, even if csslib's defaults have changed since.

    Args:
        settings: The user's own. Paths and machine settings may differ from the recorded ones.
        manifest: From `read_resumable_manifest`.
        inherited: The settings that `extend` takes from the parent run.

    Returns:
        The recorded config and the method's class, or None if `settings` are not those that started the run.
    """
    given = _drop_none(settings)
    if not manifest or "given" not in manifest or ("method" in manifest["given"] and "method" not in given):
        return None
    stored = manifest["settings"]
    method_name, method = find_method(given.get("method", stored["method"]))
    config_type = method.get_settings_model()
    fields = config_type.model_fields
    if given.keys() - fields.keys() - stored.keys():  # a stored run may have settings that its method does not use
        return None
    user_config = validate(
        {name: given[name] for name in given if name in fields} | {"method": method_name}, config_type
    )
    changeable = set(config_type.names(*NON_IDENTITY_TAGS))
    requested = flatten_weights(user_config.model_dump(mode="json", exclude_unset=True, exclude=changeable))
    recorded = flatten_weights(stored)
    used_names = method.get_used_settings()
    omitted = {name for name in manifest["given"] if name.partition(".")[0] in used_names} - requested.keys()
    if any(recorded.get(name) != value for name, value in requested.items()):
        return None
    if any(not inherited or name not in inherited or inherited[name] != recorded[name] for name in omitted):
        return None
    fixed = {name: value for name, value in stored.items() if name in fields and name not in changeable}
    return validate(fixed | user_config.model_dump(exclude_unset=True, include=changeable), config_type), method


def add_settings_signature[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate `function` to list its `**settings` in its signature and docstring, for `help` and completion."""
    fields = get_all_settings()
    signature = inspect.signature(function)
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in fields]
    function.__signature__ = signature.replace(parameters=[*keywords, *signature.parameters.values()])  # type: ignore[attr-defined]
    lines = "".join(f"\n    {name}: {field.description}" for name, field in fields.items())
    heading = "Settings (those left out come from the preset, recipe and method):"
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{heading}{lines}"
    return function


def _is_plain_training(settings: Mapping[str, Any]) -> bool:
    """Whether `settings` give a user's data, and nothing that asks for steps, a network or gradient descent."""
    names = _drop_none(settings).keys()
    specific = {"task", "method", "preset", "backbone", "base", "rc", "output_stride"}
    if "data" not in names or names & specific or names - set(METHODS["ridge"].get_used_settings()):
        return False
    config = validate({name: settings.get(name) for name in ("data", "pretrained")})
    return config.data not in BUILT_IN and config.pretrained is not False


def _drop_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
