"""Device selection, with the reason why a GPU is unusable."""

import re
import shutil

import torch

from csslib.errors import UserError

INSTALL_HINT = "docs/installing.md says which PyTorch to install"


def choose_device(requested: str) -> str:
    """Return the `requested` device type if it is usable, or the best usable one for "auto"."""
    if requested == "auto":
        return next(device_type for device_type in ("cuda", "mps", "cpu") if not _find_device_problem(device_type))
    if problem := _find_device_problem(requested):
        raise UserError(f"device={requested!r}, but {problem}. Omit `device` to use the best available device.")
    return requested


def describe_device(device: torch.device, requested: str) -> str:
    """Return a log line that names `device`, and why it is no GPU if `requested` is "auto"."""
    if device.type == "cuda":
        return f"Training on the GPU ({torch.cuda.get_device_name(device)})."
    if device.type == "mps":
        return "Training on the Apple GPU."
    if requested == "auto":
        return f"Training on the CPU, since {_find_device_problem('cuda')}."
    return "Training on the CPU."


def _find_device_problem(device_type: str) -> str | None:
    if device_type == "mps" and not torch.backends.mps.is_available():
        return "PyTorch finds no Apple GPU"
    if device_type != "cuda":
        return None
    if torch.cuda.is_available():
        if _has_cuda_kernels():
            return None
        return f"this build of PyTorch has no kernels for the {torch.cuda.get_device_name()}; {INSTALL_HINT}"
    if not shutil.which("nvidia-smi"):  # NVIDIA's driver installs it
        return "PyTorch finds no GPU"
    if not torch.version.cuda:
        return f"this build of PyTorch has no CUDA; {INSTALL_HINT}"
    return f"PyTorch finds no GPU: it is hidden, or its driver is too old for CUDA {torch.version.cuda}; {INSTALL_HINT}"


def _has_cuda_kernels() -> bool:
    """sm_XY runs on later GPUs of its own generation, and compute_XY on all later ones. ROCm builds list neither."""
    capability = torch.cuda.get_device_capability()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(
        (int(major), int(minor)) <= capability and (prefix == "compute" or int(major) == capability[0])
        for prefix, major, minor in targets
    )
