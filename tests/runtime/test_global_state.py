"""Training leaves PyTorch's global state as the caller set it. The flags exist, and are tested, without a GPU."""

import pytest
import torch

import csslib
from csslib.runtime.hardware import DeviceContext
from csslib.runtime.workers import load_batches

CUDA = torch.device("cuda", 0)
OPERATORS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)


def get_precisions():
    return [operator.fp32_precision for operator in OPERATORS]


@pytest.fixture(autouse=True)
def restore_flags(monkeypatch):
    precisions = get_precisions()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    yield
    torch.set_float32_matmul_precision("highest")
    for operator, precision in zip(OPERATORS, precisions, strict=True):
        operator.fp32_precision = precision


@pytest.fixture
def cuda_generator(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: generator.set_state(state))
    return generator


def test_generators_and_flags_are_restored_after_an_interrupt(cuda_generator):
    hardware = DeviceContext(CUDA, bfloat16=False)
    before = (torch.get_rng_state(), cuda_generator.get_state())
    precisions = get_precisions()
    with pytest.raises(KeyboardInterrupt), hardware.isolate_global_state():
        hardware.seed(5)
        torch.backends.cudnn.benchmark = False
        assert cuda_generator.initial_seed() == 5 and get_precisions()[:2] == ["ieee", "ieee"]
        raise KeyboardInterrupt
    torch.testing.assert_close((torch.get_rng_state(), cuda_generator.get_state()), before)
    assert torch.backends.cudnn.benchmark and torch.backends.cudnn.allow_tf32 and get_precisions() == precisions


@pytest.mark.parametrize("api", ["default", "older", "newer"])
def test_float32_disables_tf32_whichever_api_enabled_it(api):
    if api == "older":
        torch.set_float32_matmul_precision("medium")
    if api == "newer":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    precisions = get_precisions()
    with DeviceContext(CUDA, bfloat16=False).autocast():
        assert get_precisions()[:2] == ["ieee", "ieee"]
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert get_precisions() == precisions
    assert api != "older" or torch.get_float32_matmul_precision() == "medium"


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_loader_restores_cudnn_benchmark():
    batches = load_batches([0], [[0]], 1, lambda items: [items], csslib.Config(workers=0), DeviceContext(CUDA, False))
    assert [torch.backends.cudnn.benchmark for _ in batches] == [False] and torch.backends.cudnn.benchmark


def test_train_restores_the_state_of_the_real_device(tiny, tmp_path):
    def get_state():
        return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_available() else ())]

    before = get_state()
    precisions = get_precisions()
    csslib.train(**tiny, last_step=1, out=tmp_path)
    torch.testing.assert_close(get_state(), before)
    assert torch.backends.cudnn.benchmark and get_precisions() == precisions
