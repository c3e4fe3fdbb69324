"""The digest of a user's method: its code, and every value and helper that the code can reach."""

import dis
import hashlib
import importlib.util
import inspect
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from pydantic import BaseModel

from csslib.config import Config
from csslib.methods import Method, Plugin
from csslib.runs.files import get_tensor_bytes
from csslib.runs.migration import FORMAT_2_SETTINGS, find_original_name

UNTRACKABLE_PREFIX = "unsure "  # the prefix of the digest of a method whose changes cannot be detected
# Code that uses these names can depend on a file or the environment, or look names up dynamically.
IO_NAMES = {"open", "read", "load", "load_file", "loadtxt", "genfromtxt", "fromfile", "safe_open", "imread"}
IO_NAMES |= {"decode_image", "environ", "getenv", "argv", "import_module", "__dict__", "__globals__"}
DYNAMIC_BUILTINS = {"eval", "exec", "globals", "input", "__import__"}
INSTALL_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)


class _UntrackableError(Exception):
    """The method depends on something that its digest cannot cover."""


def compute_method_digest(method: type[Method]) -> str:
    """Return a digest that changes with the behavior of `method`, or a unique one if that cannot be determined."""
    classes = (base for cls in (method, *method.plugins) for base in cls.__mro__)
    user_packages = {cls.__module__.partition(".")[0] for cls in classes if issubclass(cls, Plugin)} - {"csslib"}
    try:
        return hashlib.sha256(repr(_Serializer(user_packages).serialize(method)).encode()).hexdigest()[:16]
    except (_UntrackableError, RecursionError):
        return UNTRACKABLE_PREFIX + uuid.uuid4().hex


class _Serializer:
    """Convert objects to nested lists. Installed code is represented by its name, and the user's code by its content.

    Runs store a digest of the result, so its form must not change.

    Args:
        user_packages: The packages that define the method, which count as the user's code even if installed.
    """

    def __init__(self, user_packages: set[str]) -> None:
        self.user_packages = user_packages
        self.visited: dict[int, tuple[int, object]] = {}  # each object is kept alive, so that its id is not reused

    def serialize(self, value: Any) -> object:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return value
        if type(value) is tuple:
            return [self.serialize(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted(repr(self.serialize(item)) for item in value)
        if id(value) in self.visited:
            return "again", self.visited[id(value)][0]
        self.visited[id(value)] = len(self.visited), value
        if original_name := find_original_name(value):
            return type(value).__name__ if isinstance(value, type) else "function", list(original_name)
        return type(value).__name__, self.serialize(tuple(self._get_components(value)))

    def _get_components(self, value: Any) -> Iterable[object]:
        if isinstance(value, ModuleType):
            return [value.__name__] if self._is_installed(value.__name__) else _get_members(value)
        if isinstance(value, type) and self._is_installed(value.__module__):
            return value.__module__, value.__qualname__
        if isinstance(value, type):
            return value.__name__, value.__bases__, _get_members(value), _get_field_defaults(value)
        if isinstance(value, FunctionType):
            return self._get_function_components(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts, value.co_varnames, value.co_exceptiontable
        if isinstance(value, classmethod | staticmethod):
            return [value.__func__]
        if isinstance(value, property | cached_property):
            return [getattr(value, name, None) for name in ("fget", "fset", "func")]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return str(value.dtype), tuple(value.shape), hashlib.sha256(get_tensor_bytes(value)).digest()
        if type(value) is itemgetter and set(names := value.__reduce__()[1]) >= Config.model_fields.keys():
            # pydantic's __hash__ lists every field. csslib's own are pinned, so that adding one changes no digest.
            return itemgetter, (*FORMAT_2_SETTINGS, *(name for name in names if name not in Config.model_fields))
        if type(value) in (list, dict):
            return value.items() if isinstance(value, dict) else value
        try:
            state = value.__reduce_ex__(4)  # what pickle would store
        except Exception as error:  # a lock, a generator or an open file: the exception depends on the type
            raise _UntrackableError from error
        if isinstance(state, str):
            return state, getattr(value, "__wrapped__", None)
        return [tuple(item) if isinstance(item, Iterator) else item for item in state]

    def _get_function_components(self, function: FunctionType) -> list[object]:
        code = function.__code__
        is_installed = self._is_installed(function.__globals__.get("__name__", ""))
        if is_installed and self._is_installed(function.__module__) and "<" not in function.__qualname__:
            return [function.__module__, function.__qualname__]
        try:
            closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError as error:  # a variable that is not yet assigned
            raise _UntrackableError from error
        components = [function.__defaults__, function.__kwdefaults__, closure, vars(function)]
        if is_installed:  # a decorator's wrapper: the user's function is in its closure
            return [code.co_qualname, *components]
        references = [each for each in _iterate_instructions(code) if each.opcode in dis.hasname]
        global_names = sorted({each.argval for each in references if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        imports = [each.argval for each in references if each.opname == "IMPORT_NAME"]
        uses_io = any(each.argval in IO_NAMES or each.argval.startswith("read_") for each in references)
        if uses_io or DYNAMIC_BUILTINS.intersection(global_names) or not all(map(self._is_installed, imports)):
            raise _UntrackableError
        return [code, *components, *((name, function.__globals__.get(name)) for name in global_names)]

    def _is_installed(self, module: str | None) -> bool:
        name = (module or "").partition(".")[0]
        if name in ("", "__main__", *self.user_packages):
            return False
        spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
        origin = spec and spec.origin or ""
        is_in_directory = any(Path(origin).is_relative_to(str(directory)) for directory in INSTALL_DIRECTORIES)
        return origin in ("built-in", "frozen") or is_in_directory


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)


def _get_members(owner: type | ModuleType) -> tuple[tuple[str, object], ...]:
    """Return what `owner` defines, without the attributes that Python adds."""
    return tuple(
        (name, value)
        for name, value in vars(owner).items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType) and not name.startswith("__annotate")
    )


def _get_field_defaults(cls: type) -> dict[str, object]:
    """Return the defaults that the pydantic model `cls` declares, which are not among its members."""
    if not issubclass(cls, BaseModel):
        return {}
    return {name: cls.model_fields[name].default for name in inspect.get_annotations(cls) if name in cls.model_fields}
