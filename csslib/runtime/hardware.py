"""The device and precision of a process, and its collective operations under torchrun."""

import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from csslib.config import Config
from csslib.runtime.caches import Caches, get_shared_caches
from csslib.runtime.devices import choose_device
from csslib.runtime.winograd import set_winograd

SIDE_STREAM_MIN_BYTES = 2**22  # larger tensors are copied to a GPU on a separate stream


@dataclass(frozen=True)
class DeviceContext:
    """One process's device and precision, and its rank.

    Attributes:
        device: Where it computes.
        bfloat16: Whether forward passes use bfloat16 autocast. Otherwise they use IEEE float32, never TF32.
        channels_last: Whether networks use the channels-last memory format.
        rank: The index of this process.
        processes: The world size.
        winograd: Whether float32 convolutions on a CPU use `WinogradConv`.
        caches: Decoded images and frozen features.
    """

    device: torch.device
    bfloat16: bool
    channels_last: bool = True
    rank: int = 0
    processes: int = 1
    winograd: bool = True
    caches: Caches = field(default_factory=Caches, compare=False, repr=False)

    @property
    def is_single_gpu(self) -> bool:
        """Whether this is the only process, and it uses CUDA."""
        return self.device.type == "cuda" and self.processes == 1

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that computes in this precision."""
        if self.bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return _disable_tf32() if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def isolate_global_state(self) -> Iterator[None]:
        """Restore the caller's random generators and cuDNN flags on exit. In float32, disable TF32 until then."""
        with ExitStack() as stack:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self.device.type != "cpu":
                module = torch.get_device_module(self.device)
                stack.callback(module.set_rng_state, module.get_rng_state(self.device), self.device)
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            if not self.bfloat16:
                stack.enter_context(self.autocast())  # backward passes and solvers run outside their own `autocast`
            yield

    def prepare_module[Module: nn.Module](self, network: Module) -> Module:
        """Move `network` to the device, with the fastest memory format and convolutions, and return it."""
        set_winograd(network, self.winograd and self.device.type == "cpu" and not self.bfloat16)
        for module in network.modules() if self.device.type == "mps" else ():
            if isinstance(module, nn.BatchNorm2d) and _make_contiguous not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_make_contiguous)
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        return network.to(self.device, memory_format=memory_format)  # type: ignore[call-overload]

    def prepare_student[Module: nn.Module](self, network: Module) -> Module:
        """Move a trainable `network` to the device. With several GPUs, its BatchNorm layers are synchronized."""
        if self.processes > 1 and self.device.type == "cuda":
            convert_sync_batchnorm(network)  # in place; torch's own would drop the activation of timm's BatchNormAct2d
        return self.prepare_module(network)

    def prepare_teacher[Module: nn.Module](self, network: Module) -> Module:
        """Move a frozen `network` to the device. Under bfloat16 its weights are cast once, not in each iteration."""
        return self.prepare_module(network).bfloat16() if self.bfloat16 else self.prepare_module(network)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device, without synchronizing."""
        if self.device.type != "cuda":
            return tensor.to(self.device)
        if tensor.nbytes < SIDE_STREAM_MIN_BYTES:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        with torch.cuda.stream(_get_copy_stream()):
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(_get_copy_stream())
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the differentiable sum of `tensor` over all processes."""
        return _AllReduce.apply(tensor) if self.processes > 1 else tensor

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """Average the gradients of `parameters`. DistributedDataParallel would allow only one forward pass."""
        if self.processes == 1:
            return
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        mean = self.all_reduce(torch.cat([gradient.flatten() for gradient in gradients])) / self.processes
        chunks = mean.split([gradient.numel() for gradient in gradients])
        for parameter, gradient, chunk in zip(parameters, gradients, chunks, strict=True):
            parameter.grad = gradient.copy_(chunk.view_as(gradient))

    def seed(self, seed: int) -> None:
        """Seed the generators of the CPU and of this device with `seed`. Call it inside `isolate_global_state`."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        if self.processes > 1:
            dist.broadcast(tensor, 0)

    def barrier(self) -> None:
        """Wait for the other processes."""
        if self.processes > 1:
            dist.barrier()

    def describe(self) -> dict[str, str | int]:
        """Return the `hardware` entry of config.json."""
        return {
            "device": self.device.type,
            "name": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else platform.machine(),
            "precision": "bfloat16" if self.bfloat16 else "float32",
            "threads": torch.get_num_threads(),
            "processes": self.processes,
        }


CPU = DeviceContext(torch.device("cpu"), bfloat16=False)


def create_device_context(config: Config, join: bool = False) -> DeviceContext:
    """Resolve the machine settings.

    Args:
        config: Its `device`, `precision`, `channels_last` and `winograd` are used.
        join: Whether to join the process group that torchrun has set up, if there is one.

    Returns:
        This process's device, precision and rank.
    """
    device = torch.device(choose_device(config.device))
    rank = 0
    world_size = 1
    if join and int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        rank = dist.get_rank()
        world_size = dist.get_world_size()
    bfloat16 = _has_native_bfloat16(device) if config.precision == "auto" else config.precision == "bfloat16"
    channels_last = config.channels_last and device.type != "mps"  # there it gives wrong BatchNorm gradients
    return DeviceContext(device, bfloat16, channels_last, rank, world_size, config.winograd, get_shared_caches())


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Set PyTorch's older and newer TF32 flags together: reading an older one raises if they disagree."""
    backends = torch.backends
    operators: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for operator in (*operators, backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        with suppress(RuntimeError):  # the caller uses only the newer flags
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


def _make_contiguous(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Images are channels-last, and convolutions propagate that whatever the format of their weights."""
    return inputs[0].contiguous()


@cache
def _get_copy_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _AllReduce.apply(gradient)
