"""PyTorch's private names are in one module, and a call works without any one of them."""

import ast
import subprocess
import sys
from pathlib import Path

import normkit.torch
from normkit.torch import _private

# Those of Python's named tuples, and the methods that a module's subclass overrides.
NOT_PRIVATE = {"_replace", "_fields", "_getframe", "_apply", "_load_from_state_dict"}
NOT_PRIVATE |= {"_check_input_dim"}


def test_this_pytorch_has_them_all():
    assert _private.MISSING == []


def test_no_other_module_has_one():
    sources = {path: path.read_text() for path in Path(normkit.torch.__file__).parent.rglob("*.py")}
    nodes = [
        (path.name, node)
        for path, source in sources.items()
        for node in ast.walk(ast.parse(source))
        if path.name != "_private.py"
    ]
    ours = {path.stem for path in sources} | {getattr(node, "name", "") for _, node in nodes}
    found = []
    for file, node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.attr)
        elif isinstance(node, ast.Attribute):
            found.append((file, node.attr))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            found += [(file, name) for name in node.module.split(".")]
            found += [(file, alias.name) for alias in node.names]
    private = {(file, name) for file, name in found if name[0] == "_" and name[-1] != "_"}
    assert {(file, name) for file, name in private if name not in ours | NOT_PRIVATE} == set()


WITHOUT_THEM = """
import pkgutil, sys, torch
from torch import nn

def resolve_name(name, find=pkgutil.resolve_name):
    if sys._getframe(1).f_globals["__name__"] == "normkit.torch._private":
        if sys.argv[1] == "all" or not any(word in name for word in sys.argv[1].split()):
            raise AttributeError(name)
    return find(name)

pkgutil.resolve_name = resolve_name
import normkit.torch as nt

assert len(nt._private.MISSING) > 10
plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))
x = torch.randn(5, 3, requires_grad=True)
expected = torch.autograd.grad(plain(x).square().sum(), x)
ours = nt.BatchNorm1d(4, activation="relu")
for model in (nn.Sequential(plain[0], ours, plain[3]), plain):
    found = torch.autograd.grad(nt.convert(model, save_memory=True)(x).square().sum(), x)
    torch.testing.assert_close(found, expected)
assert ours.num_batches_tracked == 1
"""


def test_calls_work_without_them():
    # With only the questions about observers left, the engine runs on the public stand-ins.
    for kept in ("all", "functorch dispatch_stack function_mode"):
        subprocess.run([sys.executable, "-c", WITHOUT_THEM, kept], check=True)


PATCHED_FIRST = """
import torch
from torch import nn

seen = []
for name in ("__getattr__", "__call__"):
    def method(module, *args, name=name, own=getattr(nn.Module, name), **kwargs):
        seen.append((name, type(module).__name__))
        return own(module, *args, **kwargs)
    setattr(nn.Module, name, method)
import normkit.torch as nt

model = nn.Sequential(nn.Sequential(nn.TransformerEncoderLayer(4, 1)))
runs = []
for change in (lambda model: model, nt.convert):
    change(model)
    seen.clear()
    model(torch.randn(2, 3, 4))
    runs.append(list(seen))
assert runs[0] == runs[1]
"""


def test_patches_made_before_the_import_see_every_call():
    subprocess.run([sys.executable, "-c", PATCHED_FIRST], check=True)
