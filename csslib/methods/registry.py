"""Methods by name, with all their settings and state."""

from collections.abc import Mapping

from pydantic.fields import FieldInfo
from torch import Tensor

from csslib.config import Config
from csslib.errors import UserError, describe_unknown_name
from csslib.methods.base import Method
from csslib.methods.hooks import Groups, MergedState, Plugin
from csslib.methods.validation import validate_hook_names

METHODS: dict[str, type[Method]] = {}


def register[AnyMethod: type[Method]](method: AnyMethod) -> AnyMethod:
    """Make a `method` class available by its `name`. The shared tests run on every registered method."""
    METHODS[method.name] = method
    return method


def find_method(method: object) -> tuple[str, type[Method]]:
    """Return the name and class of `method`: a registered name, a subclass of Method, or None for the default."""
    if isinstance(method, type) and issubclass(method, Method):
        name = vars(method).get("name", method.__name__)
        if METHODS.get(name, method) is not method:
            raise UserError(f"The name {name!r} belongs to another method. Give yours its own.")
        validate_hook_names(method, Method)
        for plugin in method.plugins:
            validate_hook_names(plugin, Plugin)
        return name, method
    if isinstance(method, Method):
        raise UserError(f"Give the class as the method, not an instance: method={type(method).__name__}.")
    name = Config().method if method is None else str(method)
    if name not in METHODS:
        raise UserError(describe_unknown_name("method", name, METHODS))
    return name, METHODS[name]


def get_all_settings() -> dict[str, FieldInfo]:
    """Return `Config`'s fields, then those of every registered method and its plugins."""
    models: list[type[Config]] = [Config, *(method.get_settings_model() for method in METHODS.values())]
    return {name: field for model in models for name, field in model.model_fields.items()}


def find_methods_using(setting: str) -> list[str]:
    """Return the names of the registered methods that use `setting`."""
    return [name for name, method in METHODS.items() if setting in method.get_used_settings()]


def merge_states(memory: Mapping[str, Tensor], groups: Groups) -> MergedState:
    """Return every registered method's and plugin's `merge_state`: an extended run has entries from several."""
    parts = dict.fromkeys(part for method in METHODS.values() for part in (method, *method.plugins))
    return {name: values for part in parts for name, values in part.merge_state(memory, groups).items()}
