"""The files of a run directory: atomic writes, checksums, and reads with clear errors."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from csslib.errors import UserError

FORMAT = 3  # of run directories and model files; every earlier one is read too
CONFIG = "config.json"
RESULTS = "results.json"
LOSSES = "losses.csv"
CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"
MEMORY = "memory.safetensors"
SAMPLE_HASHES = "photos.json"
STEP_FILES = (MODEL, MEMORY, SAMPLE_HASHES)
PARTIAL = ".partial"
RESTORE_HINT = "Restore it from a copy, or retrain the run with overwrite=True."
MIN_SHARED_BYTES = 2**22  # a smaller saving does not justify a file that depends on another


def get_step_directory(run_directory: Path, step: int) -> Path:
    """Return the directory of the files of `step` in `run_directory`."""
    return run_directory / f"step_{step}"


def list_step_files(step: int, names: Iterable[str] = STEP_FILES) -> list[str]:
    """Return the relative paths of the files `names` of `step`, as results.json lists them."""
    return [f"{get_step_directory(Path(), step)}/{name}" for name in names]


def has_saved_output(run_directory: Path) -> bool:
    """Return whether `run_directory` holds a run that has saved more than config.json."""
    outputs = (RESULTS, LOSSES, CHECKPOINT, *list_step_files(0, [MODEL]))
    return (run_directory / CONFIG).is_file() and any((run_directory / name).exists() for name in outputs)


def flatten_weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with each loss weight as its own entry, such as `weights.kd`."""
    weights = {f"weights.{name}": value for name, value in settings.get("weights", {}).items()}
    return {name: value for name, value in settings.items() if name != "weights"} | weights


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Write a file atomically.

    Args:
        path: The file to create or replace.
        durable: Whether to flush the new file to disk before it replaces `path`.

    Yields:
        A temporary path to write to, which does not exist yet.
    """
    temporary = path.with_name(path.name + PARTIAL)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.unlink(missing_ok=True)  # a killed process may have left a hard link to another run's file
        try:
            yield temporary
            if durable:
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error}. Earlier files are intact; fix this and retry.") from error


def link_or_copy(source: Path, destination: Path) -> None:
    """Make `destination` a hard link to `source`, or a copy where the file system refuses the link."""
    with write_atomically(destination, durable=False) as temporary:
        try:
            temporary.hardlink_to(source.resolve())
        except (OSError, NotImplementedError):
            shutil.copyfile(source, temporary)
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` and its checksum to `path`, atomically."""
    checksummed = content | {"checksum": _compute_checksum(content)}
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(checksummed, indent=1, ensure_ascii=False, allow_nan=False) + "\n", "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Return the content that `write_json` wrote to `path`. A missing or damaged file is a UserError."""
    try:
        content = _validate_format(json.loads(path.read_bytes()), path)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"Could not read {path}: {error}.") from error
    return _validate_checksum(content, {}, path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], previous_step: int | None = None, **metadata: Any) -> None:
    """Write a safetensors file atomically.

    Args:
        path: The file.
        tensors: By name, on any device.
        previous_step: A step of the same run. Tensors that equal those in its file of the same name are stored as
            references, if that saves `MIN_SHARED_BYTES`.
        metadata: JSON-serializable values, stored with a checksum that also covers the referenced tensors.
    """
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": FORMAT, **metadata}
    if previous_step is not None and (shared := _find_shared_tensors(path, tensors, previous_step)):
        metadata["shared"] = shared
    metadata["checksum"] = _compute_checksum(metadata, tensors)
    stored = {name: tensor for name, tensor in tensors.items() if name not in metadata.get("shared", ())}
    with write_atomically(path) as temporary:
        temporary.write_bytes(save(stored, {"csslib": json.dumps(metadata)}))


def read_tensors(path: Path, hint: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` wrote, and verify its checksum.

    Args:
        path: The file.
        hint: What the error message advises if the file is damaged.

    Returns:
        All the tensors on the CPU, the referenced ones included, and the metadata.
    """
    tensors, metadata = _read_with_references(path, hint)
    metadata.pop("shared", None)
    return tensors, metadata


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 of `path`, ignoring the whitespace of a JSON file and the line endings of a CSV file."""
    if path.suffix == ".json":
        return _compute_checksum(read_json(path))
    if path.suffix == ".csv":
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the values of `tensor` as bytes, for any dtype."""
    if not tensor.numel():
        return memoryview(b"")
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _get_step_file(path: Path, step: int) -> Path:
    """Return the file of `step` that corresponds to `path`, in the same run directory."""
    return get_step_directory(path.absolute().parent.parent, step) / path.name


def _find_shared_tensors(path: Path, tensors: Mapping[str, Tensor], previous_step: int) -> dict[str, int]:
    """Return, for each tensor that is unchanged since `previous_step`, the step whose file stores it."""
    previous_tensors, previous_metadata = _read_with_references(_get_step_file(path, previous_step))
    shared = {}
    for name, tensor in tensors.items():
        previous = previous_tensors.get(name)
        has_same_type = previous is not None and (previous.dtype, previous.shape) == (tensor.dtype, tensor.shape)
        if has_same_type and bytes(get_tensor_bytes(previous_tensors[name])) == bytes(get_tensor_bytes(tensor)):
            shared[name] = previous_metadata.get("shared", {}).get(name, previous_step)
    return shared if sum(tensors[name].nbytes for name in shared) >= MIN_SHARED_BYTES else {}


def _read_with_references(path: Path, hint: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, metadata = _read_safetensors(path, hint)
    shared = metadata.get("shared", {})
    if not isinstance(shared, dict) or any(type(step) is not int for step in shared.values()):
        raise UserError(f"{path} is damaged: its `shared` entry must map tensor names to step indices.")
    sources = {step: _get_step_file(path, step) for step in sorted(set(shared.values()))}
    for step, source in sources.items():
        if not source.is_file():
            raise UserError(
                f"{path} shares tensors with step {step} of its run, but {source} is missing. Load the run "
                "directory; csslib.open_run(directory).save_model(file) writes a model file that loads on its own."
            )
        tensors |= _read_safetensors(source, hint, [name for name in shared if shared[name] == step])[0]
    label = " or ".join(map(str, [path, *sources.values()]))
    return tensors, _validate_checksum(metadata, tensors, label, hint)


def _read_safetensors(
    path: Path, hint: str, names: Iterable[str] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = _validate_format(json.loads((file.metadata() or {}).get("csslib", "null")), path)
            return {name: file.get_tensor(name).clone() for name in names or file.keys()}, metadata
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is missing, truncated or damaged ({error}). {hint}".strip()) from error


def _compute_checksum(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None) -> str:
    checksum = hashlib.sha256(json.dumps(json.loads(json.dumps(metadata)), sort_keys=True).encode())
    for name, tensor in sorted((tensors or {}).items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(get_tensor_bytes(tensor))
    return checksum.hexdigest()


def _validate_checksum(
    metadata: dict[str, Any], tensors: Mapping[str, Tensor], label: str | Path, hint: str = ""
) -> dict[str, Any]:
    """Return `metadata` without its checksum, which must match if it has one."""
    recorded = metadata.pop("checksum", None)
    if recorded is not None and recorded != _compute_checksum(metadata, tensors):
        raise UserError(f"{label} is damaged or edited: it does not match its checksum. {hint or RESTORE_HINT}")
    return metadata


def _validate_format(content: object, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or "format" not in content:
        raise UserError(f"{path} was not written by csslib.")
    if content["format"] not in range(1, FORMAT + 1):
        raise UserError(
            f"{path} is in format {content['format']}, and this csslib reads up to format {FORMAT}. Upgrade csslib."
        )
    return content
