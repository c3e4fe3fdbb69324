"""A run's identity: the values that must be equal for two commands to share a run directory."""

import hashlib
import json
from pathlib import Path
from typing import Any

from csslib.config import Config, Tag
from csslib.data.dataset import Dataset
from csslib.methods import METHODS, Method
from csslib.methods.registry import get_all_settings
from csslib.readers.images import find_images
from csslib.runs.files import compute_file_checksum, flatten_weights
from csslib.runs.method_code import UNTRACKABLE_PREFIX, compute_method_digest

NON_IDENTITY_TAGS: tuple[Tag, ...] = (
    "place",
    "folder",
    "machine",
)  # the reader's options act through the data's fingerprint
DIGEST_MESSAGES = {  # entries that are digests, and what a difference means
    "data": "its images, masks or classes differ",
    "code": "the method's code, or a value that it uses, differs",
    "start": "it started from another model",
    "pretrained_file": "the `pretrained` file's content differs",
}


def build_identity(config: Config, method: type[Method], dataset: Dataset) -> dict[str, Any]:
    """Return all of `config`, `method` and `dataset` that determines the result, except csslib's own code."""
    identity = config.model_dump(mode="json", exclude=set(config.names(*NON_IDENTITY_TAGS))) | {
        "data": dataset.fingerprint
    }
    if not method.is_built_in():
        identity["code"] = compute_method_digest(method)
    for name in method.image_directory_settings:
        if directory := identity.get(name):  # these images count by their content, as the data's do
            identity[name] = digest([compute_file_checksum(file) for file in find_images(directory)])
    return identity | hash_pretrained_file(config)


def hash_pretrained_file(config: Config) -> dict[str, str]:
    """Return the identity's entry for the file `config.pretrained`, if it exists: a run can resume without it."""
    path = Path(config.pretrained).expanduser() if isinstance(config.pretrained, str) else None
    return {"pretrained_file": compute_file_checksum(path)} if path and path.is_file() else {}


def describe_differences(stored: dict[str, Any], requested: dict[str, Any]) -> str:
    """Describe how the `stored` identity or base signature differs from the `requested` one; "" if it does not."""
    stored = _get_default_settings() | stored  # a setting that is newer than the run had its default
    messages = DIGEST_MESSAGES | {
        name: f"the `{name}` images differ" for method in METHODS.values() for name in method.image_directory_settings
    }
    if requested.get("code", "").startswith(UNTRACKABLE_PREFIX):
        messages["code"] = "the method uses a file, the environment or an object that may have changed since"
    changed = [name for name in dict.fromkeys([*requested, "start"]) if stored.get(name) != requested.get(name)]
    return "; ".join(
        messages.get(name) or f"its {name} is {stored.get(name)!r}, not {requested[name]!r}" for name in changed
    )


def get_conditions(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the identity in `manifest` without its seed, and without the settings that have their defaults."""
    identity = manifest.get("added_settings", {}) | manifest["identity"]
    defaults = _get_default_settings()
    if "start_conditions" in manifest:  # the run that it started from may have had another seed too
        identity["start"] = manifest["start_conditions"]
    conditions = {name: value for name, value in identity.items() if name == "data" or value != defaults.get(name)}
    return flatten_weights({name: value for name, value in conditions.items() if name != "seed"})


def digest(value: object) -> str:
    """Return ten hex digits of the SHA-256 of the JSON-serializable `value`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _get_default_settings() -> dict[str, Any]:
    """Return the defaults as config.json stores them. It stores the size that tile="auto" chose, or false."""
    return json.loads(json.dumps({name: field.default for name, field in get_all_settings().items()})) | {"tile": False}
