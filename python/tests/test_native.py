"""The native module's own interface: specs, checks without memory, and passes over a record."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from normkit._call import ACTIVATIONS
from normkit._native import Spec, spec_of, torch_forward, torch_repeat


def test_settings_share_a_spec_only_if_they_are_the_same():
    def settings():
        for eps in (0, 1, 0.5, np.float64(0.25), np.float32(0.125)):
            for size in (2, (2,), (2, 2), (1, 2), torch.Size([3]), [4], np.int64(5)):
                for activation in (None, ("leaky_relu", 0.5, 0.0), ("elu", 0.5, 0.0)):
                    yield "layer", eps, activation, size

    for _ in range(2):
        for kind, eps, activation, size in settings():
            found = spec_of(kind, eps, activation, size)
            assert (found.eps, found.activation) == (eps, activation)
            assert found.normalized_shape == tuple(np.atleast_1d(size))
    assert spec_of("layer", 0.5, None, (2,)) is spec_of("layer", 1 / 2, None, tuple(range(2, 3)))
    assert [spec_of("batch", step, None).eps for step in range(2000)] == list(range(2000))


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("lyer", {}, "kind"),
        ("batch", {"per_step": True}, "per_step"),
        ("group", {"momentum": 0.1}, "momentum"),
        ("instance", {"axis": 1}, "axis"),
        ("layer", {"normalized_shape": 4, "eps_is_floor": True}, "eps_is_floor"),
    ],
)
def test_an_unknown_kind_or_a_misplaced_option_is_refused(kind, options, name):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        Spec(kind, **options)


def test_a_check_needs_only_shapes_and_types():
    spec, x = Spec("group", num_groups=2), ((1 << 20, 4, 1 << 20), torch.bfloat16)
    spec.check(x=x, residual=x, weight=((4,), torch.float32), mask=((1 << 20,), torch.bool))
    with pytest.raises(ValueError, match="weight: expected 4 values, found 3"):
        spec.check(x=x, weight=((3,), torch.float32))
    with pytest.raises(TypeError, match=r"mask: expected booleans, found torch\.int64"):
        spec.check(x=x, mask=((1,), torch.int64))


def test_a_repeated_pass_has_the_same_bits_and_changes_no_state():
    spec = Spec("batch", momentum=0.1, activation=ACTIVATIONS["relu"])
    x, residual = torch.randn(2, 6, 5, 7, 8).movedim(-1, 2) + 100
    inputs = (x, torch.randn(8), torch.randn(8), residual - 100)
    mean, var = torch.zeros(8), torch.ones(8)
    y, record = torch_forward(spec, False, *inputs, running_mean=mean, running_var=var, save=True)
    tracked = mean.clone()
    again = torch_repeat(record, inputs)
    assert torch.equal(again, y) and again.stride() == y.stride() and torch.equal(mean, tracked)


@pytest.mark.parametrize("adds", [False, True])
def test_a_dead_input_is_overwritten_unless_the_pass_reads_it_otherwise(adds):
    spec, (x, other) = Spec("layer", normalized_shape=300), torch.randn(2, 400, 300)

    def run(x, other, **options):
        found = torch_forward(
            spec, False, x, **{"branch" if adds else "residual": other}, **options
        )
        return found[::2] if adds else (found,)

    dead = x.clone()
    found = run(dead, other, overwrite=True)
    assert found[-1] is dead and all(map(torch.equal, found, run(x, other)))
    dead = x.clone()
    assert all(map(torch.equal, run(dead, dead, overwrite=True), run(x, x)))


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_running_out_of_memory_on_a_masked_call_raises():
    program = """
import os, resource
import numpy as np
import normkit.numpy as nk

nk.set_num_threads(1)
x, mask = np.zeros((1, 1, 1 << 28), np.float16), np.zeros((1, 1, 1 << 28), np.uint8)
used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 23), resource.RLIM_INFINITY))
for mask[0, 0, 0] in (1, 2):
    try:
        nk.instance_norm(x, mask=mask.view(bool), out=x)
    except MemoryError:
        print("raised")
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout.split() == ["raised"] * 2, ran.stderr
