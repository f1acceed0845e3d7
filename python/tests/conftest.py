import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from normkit.torch import _autograd, _dispatch


class Watching(TorchDispatchMode):
    """Any dispatch mode must see each operator, so calls under it take the decomposition."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def engine_only(monkeypatch):
    def refuse(call):
        pytest.fail(f"an ordinary {call.settings.kind} call took the decomposition")

    monkeypatch.setattr(_dispatch, "decompose", refuse)
    monkeypatch.setattr(_autograd, "decompose", refuse)


@pytest.fixture(params=["engine", "decomposition"])
def route(request):
    """Runs a test once on each of the two routes."""
    with Watching() if request.param == "decomposition" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(scope="session")
def pretrained_model():
    timm = pytest.importorskip("timm")
    try:
        return timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"cannot download timm/resnet50.a1_in1k: {error}")
