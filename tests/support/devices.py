"""A pytest plugin. Without a GPU, every kernel that a test launches runs under the strict interpreter.

As tests/conftest.py it would put tests/ on sys.path, where bench/ and kernels/ would pass for packages.
"""

import importlib.util
import os

import pytest
import strict
import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"

if HAS_TRITON and not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    strict.install()


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreter: needs the strict interpreter, so is skipped on a GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("interpreter") and (ON_GPU or not HAS_TRITON):
        pytest.skip("needs the strict interpreter")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture(scope="session", params=["torch", "triton"])
def backend(request):
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    return request.param
