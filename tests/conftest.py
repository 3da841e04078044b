import gc
import os

import numpy as np
import pytest

import falchion as fl
from falchion.devices import get_device


def _why_no_gpu():
    try:
        get_device("cuda")
    except fl.DeviceError as error:
        return f"needs a GPU: {str(error).splitlines()[0]}"
    return None


def pytest_addoption(parser):
    parser.addoption("--stress", action="store_true", help="run test_stress.py at full size, for a GPU")


def pytest_configure(config):
    gc.set_threshold(50_000)  # Imports and tracing allocate so much that 700 means constant collections.
    if config.getoption("numprocesses", None):
        # The workers inherit this. They fill the cores already, so OpenMP threads would spin for each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Or every full collection would walk all of PyTorch, JAX and the tests.
    gc.freeze()


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    reason = _why_no_gpu() if marked else None
    for item in marked if reason else []:
        item.add_marker(pytest.mark.skip(reason=reason))


CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", "emulator", CUDA])
def device(request):
    return request.param


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Plans take no `device`, so their tests set the variable."""
    monkeypatch.setenv("FALCHION_DEVICE", "cpu")


@pytest.fixture
def where(device, on_the_cpu, monkeypatch):
    monkeypatch.setenv("FALCHION_DEVICE", device)
    return device


@pytest.fixture(params=["emulator", CUDA])
def kernel_device(request):
    """The devices that run kernels, and so take a config."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def fresh_torch(monkeypatch):
    """PyTorch is seeded and has compiled nothing, and tensors choose the device."""
    torch = pytest.importorskip("torch")
    monkeypatch.delenv("FALCHION_DEVICE", raising=False)
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def exact_cudnn():
    """cuDNN computes f32 references without TF32."""
    with pytest.importorskip("torch").backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=["cpu", CUDA])
def place(request):
    """A torch device."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(22)
    torch.compiler.reset()
    return request.param
