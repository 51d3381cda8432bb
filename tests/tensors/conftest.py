import numpy as np
import pytest
import torch

from otel_ml.tensors import _host, _summarize, summarize


def use_kernel(name, monkeypatch):
    if name != "numpy" and _host.kernel not in (name, "avx2"):
        pytest.skip(f"the {name} kernel is not available here")
    monkeypatch.setattr(_host, "kernel", name)


def use_device_path(monkeypatch):
    """Have CPU tensors taken for an accelerator's."""
    monkeypatch.setattr(_summarize, "_is_on_device", torch.is_tensor)


@pytest.fixture(params=["avx2", "portable", "numpy"])
def kernel(request, monkeypatch):
    use_kernel(request.param, monkeypatch)
    return request.param


@pytest.fixture
def on_device(monkeypatch):
    use_device_path(monkeypatch)


@pytest.fixture(params=["avx2", "portable", "numpy", "torch"])
def path(request, monkeypatch):
    """Each way that a tensor can be summarised."""
    if request.param == "torch":
        use_device_path(monkeypatch)
    else:
        use_kernel(request.param, monkeypatch)
    return request.param


@pytest.fixture
def run(path):
    """Summarise a NumPy array in each way."""
    return (lambda array: summarize(torch.from_numpy(np.array(array)))) if path == "torch" else summarize


@pytest.fixture
def rng():
    return np.random.default_rng(0)
