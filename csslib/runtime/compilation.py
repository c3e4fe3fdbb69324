"""Compilation, CUDA graphs and activation checkpointing. They change how code is called, never what it computes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from timm.models import checkpoint
from torch import Tensor, nn

from csslib.config import Config
from csslib.errors import UserError
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.progress import log

Block = Callable[[Tensor], Tensor]
COMPILE_MIN_PIXELS = 60_000 * 512**2  # training pixels in a run: about a minute saved on an H100
RECOMPILE_LIMIT = 64  # a ResNet has about ten block types, each run in three modes


def resolve_compilation[AnyConfig: Config](
    config: AnyConfig, hardware: DeviceContext, iteration_count: int
) -> AnyConfig:
    """Resolve compile="auto".

    Args:
        config: The run's settings.
        hardware: The device to compile for.
        iteration_count: The iterations that remain.

    Returns:
        `config` with a boolean `compile`.

    Raises:
        UserError: `compile` is true, but PyTorch cannot compile on this machine.
    """
    requested = should_compile(config, hardware, iteration_count) if config.compile == "auto" else config.compile
    problem = _find_compiler_problem(hardware.device) if requested else None
    if problem and config.compile is True:
        raise UserError(
            f"compile=true, but PyTorch cannot compile here ({problem}). It needs a C and C++ compiler, "
            "Python's headers and, on a GPU, Triton. Install them, or omit `compile`."
        )
    if problem:
        log.info(f"Training without compiling, which is slower, since PyTorch cannot compile here ({problem}).")
    return config.replace(compile=requested and not problem)


def should_compile(config: Config, hardware: DeviceContext, iteration_count: int) -> bool:
    """Return whether compilation saves more time than it takes over `iteration_count` iterations."""
    if hardware.device.type != "cuda" or config.crop <= 256:
        return False
    pixel_count = iteration_count * config.batch_size * config.crop**2 / hardware.processes
    return pixel_count >= COMPILE_MIN_PIXELS and torch.cuda.get_device_capability(hardware.device) >= (8, 0)


def _find_compiler_problem(device: torch.device) -> str | None:
    """Compile a trivial function: only a trial detects every cause."""
    try:
        _compile_function(_add_one, dynamic=False, fx_graph_cache=False)(torch.ones(2, device=device))
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def _add_one(tensor: Tensor) -> Tensor:
    return tensor + 1


def enable_checkpointing[AnyConfig: Config](
    config: AnyConfig, hardware: DeviceContext, step: int, error: Exception
) -> AnyConfig:
    """Return `config` with activation checkpointing after the out-of-memory `error` in `step`, or raise a UserError."""
    if config.checkpointing != "auto" or hardware.processes > 1:
        fix = "a smaller batch_size or crop, in a new `out`" if config.checkpointing is True else "checkpointing=true"
        raise UserError(f"The GPU ran out of memory in step {step}. Run again with {fix}.") from error
    log.info("The GPU ran out of memory; continuing with activation checkpointing.")
    return config.replace(checkpointing=True)


@cache
def _compile_function(function: Callable[..., Any], dynamic: bool | None, **options: Any) -> Callable[..., Any]:
    """Compile once a process. Blocks of one shape share their code, across networks and steps."""
    compiled = torch.compile(function, dynamic=dynamic, options=options)
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)(compiled)


@contextmanager
def ignore_compiler_warnings() -> Iterator[None]:
    """Hide Inductor's warnings, which are advice for PyTorch's developers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch._inductor")
        yield


def compile_loss[**P, R](loss: Callable[P, R], config: Config) -> Callable[P, R]:
    """Compile `loss` if `config.compile` is true. It is recompiled once, when the class count first changes."""
    if config.compile is not True:
        return loss
    return _compile_function(loss, None, **{"triton.persistent_reductions": False})  # slow across NCHW channels


def _call_block(block: Block, features: Tensor) -> Tensor:
    return block(features)


def build_block_caller(config: Config) -> Callable[[Block, Tensor], Tensor]:
    """Return a function that runs one block of a network, as `config.compile` and `config.checkpointing` specify."""
    call = _compile_function(_call_block, dynamic=False) if config.compile is True else _call_block
    if config.checkpointing is not True:
        return call

    def call_with_checkpointing(block: Block, features: Tensor) -> Tensor:
        if not (isinstance(block, nn.Module) and torch.is_grad_enabled()):
            return call(block, features)
        # timm's switch for a whole model would count each batch twice in BatchNorm.
        return checkpoint(
            call, block, features, use_reentrant=False, context_fn=lambda: (nullcontext(), _preserve_buffers(block))
        )

    return call_with_checkpointing


@contextmanager
def _preserve_buffers(block: nn.Module) -> Iterator[None]:
    """Recomputing a block must not update BatchNorm's running statistics a second time."""
    buffers = list(block.buffers())
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, values in zip(buffers, saved, strict=True):
            buffer.data.copy_(values)


class CudaGraphFunction:
    """Capture a function as a CUDA graph on its third call, and replay it from then on.

    Python would otherwise take longer to launch an iteration's kernels than the GPU takes to run them.

    Args:
        function: Takes a named tuple of tensors, whose shapes never change.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.call_count = 0
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, inputs: Any) -> Any:
        self.call_count += 1
        stream = _get_capture_stream()
        if self.call_count < 3:  # compilation and kernel selection happen here
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                outputs = self.function(inputs)
            torch.cuda.synchronize()
            return outputs
        if self.call_count == 3:
            self.inputs = inputs._make(tensor.clone() for tensor in inputs)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = self.function(self.inputs)
        for captured, tensor in zip(self.inputs, inputs, strict=True):
            captured.copy_(tensor)
        self.graph.replay()
        return self.outputs


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
