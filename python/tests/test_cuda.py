"""CUDA tensors: against the reference, and against the CPU where state is concerned."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk
import normkit.torch.functional as NF
from comparing import converted_pair, image
from normkit._native import HAS_CUDA, Spec, torch_forward, torch_repeat
from reference import DTYPES, Case, channels_last
from test_accuracy import KINDS, draw_case
from test_convert import stack
from test_modulation import SHAPES, formula, ours, tensors_for

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device"),
    pytest.mark.skipif(not HAS_CUDA, reason="normkit was built without the cuda feature"),
]

# Each layer, and the shape of its input.
LAYERS = {
    "batch": (lambda: nk.BatchNorm2d(8, activation="relu"), (4, 8, 6, 6)),
    "split batch": (lambda: nk.BatchNorm1d(8, activation="silu"), (30000, 8)),
    "cumulative": (lambda: nk.BatchNorm1d(600, momentum=None), (5, 600)),
    "instance": (lambda: nk.InstanceNorm1d(4, affine=True, track_running_stats=True), (3, 4, 20)),
    "group": (lambda: nk.GroupNorm(2, 8, activation=nn.PReLU(8)), (3, 8, 12)),
    "layer": (lambda: nk.LayerNorm(24), (70, 24)),
    "sparse": (lambda: nk.SparseBatchNorm(12, leakiness=0.3), (50, 12)),
    "data": (lambda: nk.DataNorm(6, affine=True), (40, 6)),
    "slots": (lambda: nk.DataNorm(6, slot_dim=3), (40, 6)),
}
each_layer = pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)


def step(layer, x, dy, run=None):
    x = x.detach().requires_grad_()
    y = (run or layer)(x)
    inputs = [x, *layer.parameters()]
    return y.detach(), *torch.autograd.grad(y, inputs, dy, materialize_grads=True)


def assert_like(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-3)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def on_device(shape):
    return torch.randn(2, *shape, device="cuda").unbind()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_random_calls(kind, dtype, engine_only):
    rng = random.Random(f"cuda {kind} {dtype}")
    for _ in range(4):
        draw_case(kind, dtype, rng).check("cuda")


@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_a_large_mean_on_a_large_tensor(kind, arrange, engine_only):
    x = arrange(torch.randn(8, 16, 96, 96) + 1e6)
    Case(kind, x, 4, torch.randn(16), torch.randn(16)).check("cuda")


@each_layer
def test_training_and_evaluation_match_the_cpu(make, shape, engine_only):
    layer = make()
    twin = copy.deepcopy(layer).cuda()
    for training in (True, True, False):
        x, dy = torch.randn(shape).relu() * 3, torch.randn(shape)
        expected = step(layer.train(training), x, dy)
        assert_like(step(twin.train(training), x.cuda(), dy.cuda()), expected)
        torch.testing.assert_close(
            twin.state_dict(), layer.state_dict(), check_device=False, rtol=1e-5, atol=1e-5
        )


@each_layer
def test_a_graph_replays_whole_steps(make, shape, engine_only):
    layer = make().cuda()
    twin, (x, dy), graph = copy.deepcopy(layer), on_device(shape), torch.cuda.CUDAGraph()
    # Nothing has warmed up, so the kernels may also be loaded during the capture.
    with torch.cuda.graph(graph):
        replayed = step(layer, x, dy)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(replayed, step(twin, x, dy))
        assert_same(layer.state_dict(), twin.state_dict())


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_updates_state_once(make, shape, reentrant):
    layer = make().cuda()
    twin, (x, dy) = copy.deepcopy(layer), on_device(shape)
    x.requires_grad_()
    checkpoint(layer, x, use_reentrant=reentrant).backward(dy)
    assert_same(x.grad, step(twin, x, dy)[1])
    assert_same(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["batch", "data"])
@pytest.mark.parametrize("training", [False, True])
def test_second_derivatives_match_the_cpu(name, training):
    def penalty_gradient(layer, x):
        (dx,) = torch.autograd.grad(layer(x.requires_grad_()).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().mean(), x)

    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape)
    layer(x + 2)
    twin = copy.deepcopy(layer.train(training)).cuda()
    assert_like(penalty_gradient(twin, x.cuda()), penalty_gradient(layer, x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_converted_model_matches_the_original(compiled, request):
    converted, original = (model.cuda() for model in converted_pair(stack()))
    if compiled:
        converted.compile(fullgraph=True, dynamic=True)
    else:
        request.getfixturevalue("engine_only")
    x = channels_last(image()).cuda()
    dy = torch.randn_like(copy.deepcopy(original)(x))
    found, expected = ((step(m, x, dy), m.state_dict()) for m in (converted, original))
    torch.testing.assert_close(found, expected)


def test_calls_run_on_the_current_stream(engine_only):
    layer, (source, dy) = nk.LayerNorm(64).cuda(), on_device((512, 64))
    expected, x = step(layer, source, dy), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        found = step(layer, x.copy_(source), dy)
    torch.cuda.synchronize()
    assert_same(found, expected)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(64), nn.ModuleList(nn.Linear(64, 64) for _ in "ab")
        self.streams = [torch.cuda.Stream() for _ in "ab"]

    def forward(self, x):
        y, main, outputs = self.norm(x), torch.cuda.current_stream(), []
        for head, stream in zip(self.heads, self.streams, strict=True):
            stream.wait_stream(main)
            y.record_stream(stream)
            with torch.cuda.stream(stream):
                outputs.append(head(y))
                # Its stream is then behind when the backward pass makes y again.
                outputs[-1].register_hook(lambda _: torch.cuda._sleep(100_000_000))
            main.wait_stream(stream)
        return outputs[0] * outputs[1]


def test_save_memory_serves_readers_on_two_streams():
    model, (x, dy) = Forked().cuda(), on_device((512, 64))
    found = step(nk.convert(model, save_memory=True), x, dy)
    assert_like(found, step(nk.revert(model), x, dy))


class Widening(nn.Module):
    def forward(self, x):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        return (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_autocast_leaves_a_written_norm_its_type(checkpointed, engine_only):
    model = nk.convert(nn.Sequential(Widening(), nn.SiLU()))
    x = torch.randn(4, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        found = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
        torch.testing.assert_close(found, nk.revert(model)(x))


@pytest.mark.parametrize(
    "name", ["BatchNorm1d", "InstanceNorm1d", "GroupNorm", "LayerNorm", "RMSNorm"]
)
def test_autocast_gives_pytorchs_types(name, engine_only):
    sizes = (2, 8) if name == "GroupNorm" else (8,)
    layer, theirs = getattr(nk, name)(*sizes).cuda(), getattr(nn, name)(*sizes).cuda()
    x = torch.randn(4, 8, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        found, expected = layer(x), theirs(x)
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
    assert torch.autograd.grad(found.sum(), x)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["GroupNorm", "LayerNorm"])
def test_autocast_reads_half_values_without_a_copy(name, create_graph, activation):
    layer = getattr(nk, name)(*((2, 8) if name == "GroupNorm" else (8,)), activation=activation)
    layer, (x, dy), saved = layer.cuda(), on_device((4, 8, 8)), []
    x, residual = x.bfloat16().requires_grad_(), dy.cos().requires_grad_()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast("cuda", torch.bfloat16), hooks:
        found = layer(x, residual=residual)
    assert saved[0].data_ptr() == x.data_ptr()
    expected, inputs = layer(x.float(), residual=residual), [x, residual, *layer.parameters()]
    torch.testing.assert_close(found, expected)
    found, expected = (
        torch.autograd.grad(y, inputs, dy, create_graph=create_graph) for y in (found, expected)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("activation", [None, nn.LeakyReLU(0.3), "silu"], ids=str)
@pytest.mark.parametrize("x_type", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_adds_half_values_without_a_copy(x_type, activation, create_graph):
    layer, (x, dy) = nk.LayerNorm(8, activation=activation).cuda(), on_device((4, 3, 8))
    x, dtotal = x.to(x_type).requires_grad_(), dy.flip(0).to(x_type)
    branch, residual = (part.bfloat16().requires_grad_() for part in on_device(x.shape))
    with torch.autocast("cuda", torch.bfloat16):
        y, total = layer(x, branch=branch, residual=residual)
    sources = [node.variable for node, _ in y.grad_fn.next_functions if node]
    assert [*map(id, sources)] == [*map(id, (x, *layer.parameters(), residual, branch))]
    assert_same(total, x + branch)
    wide = total.detach().float().requires_grad_()
    expected = layer(wide, residual=residual.float())
    torch.testing.assert_close(y, expected)
    dx, *others = torch.autograd.grad(expected, [wide, residual, *layer.parameters()], dy)
    inputs = [x, branch, residual, *layer.parameters()]
    found = torch.autograd.grad((y, total), inputs, (dy, dtotal), create_graph=create_graph)
    dx = dx + dtotal
    torch.testing.assert_close(found, (dx.to(x_type), dx.bfloat16(), *others))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["BatchNorm1d", "LayerNorm"])
def test_the_bias_may_change_before_backward_without_a_copy(name, create_graph):
    layer = getattr(nk, name)(24, activation="silu").cuda()
    (x, dy), saved = on_device((70, 24)), []
    nn.init.normal_(layer.bias)
    expected = step(layer, x, dy)[1:]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x.requires_grad_())
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), layer.weight.data_ptr()]
    nn.init.ones_(layer.bias)
    found = torch.autograd.grad(y, [x, *layer.parameters()], dy, create_graph=create_graph)
    assert_like(found, expected)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_modulation_and_the_add(kind, shapes, adds, engine_only):
    tensors, axis = tensors_for(shapes, torch.float32)
    unused = {"bias"} if kind == "rms" else set()
    unused |= set() if adds else {"branch", "gate"}
    exact = {n: None if n in unused else t.double().requires_grad_() for n, t in tensors.items()}
    given = {n: None if n in unused else t.cuda().requires_grad_() for n, t in tensors.items()}
    total = exact["x"] + exact["gate"] * exact["branch"] if adds else exact["x"]
    others = (exact[name] for name in ("weight", "bias", "scale", "shift", "residual"))

    def results(outputs, inputs):
        loss = sum((output * output.detach().cos()).sum() for output in outputs)
        return *outputs, *torch.autograd.grad(loss, [t for t in inputs.values() if t is not None])

    if not adds:
        del given["gate"]
    found = [tensor.double() for tensor in results(ours(kind, axis, **given), given)]
    assert_like(found, list(results((formula(kind, axis, total, *others), total), exact)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["batch", "instance", "layer"])
def test_a_repeat_has_the_same_bits(kind, dtype):
    size = {"normalized_shape": 2000} if kind == "layer" else {}
    spec = Spec(kind, activation=("silu", 0.0, 0.0), **size)
    x, residual = (tensor.to(dtype) for tensor in on_device((20, 2, 2000)))
    inputs = (x + 3, None, None, residual)
    y, record = torch_forward(spec, False, *inputs, save=True)
    assert_same(torch_repeat(record, inputs), y)


def test_a_cumulative_average_skips_a_batch_that_is_not_finite(engine_only):
    layer = nk.BatchNorm1d(600, momentum=None).cuda()
    twin, (first, second) = copy.deepcopy(layer), on_device((5, 600))
    spoiled = first.clone()
    spoiled[2, 555] = torch.nan
    for batch in (spoiled, first, spoiled, second):
        layer(batch)
    for batch in (first, second):
        twin(batch)
    assert layer.num_batches_tracked == 2
    assert_same(layer.state_dict(), twin.state_dict())


def test_the_backward_pass_keeps_a_mask_alive(engine_only):
    layer, (x, dy) = nk.GroupNorm(2, 4).cuda(), on_device((3, 4, 512))
    mask = x[:, :1] > 0
    expected = step(layer, x, dy, lambda x: layer(x, mask=mask))[1]
    y = layer(x.requires_grad_(), mask=mask.clone())
    reused = [torch.zeros_like(mask) for _ in range(8)]
    assert_same(torch.autograd.grad(y, x, dy)[0], expected)
    del reused


@each_layer
def test_a_device_that_is_not_the_current_one(make, shape, engine_only):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs a second CUDA device")
    layer, (x, dy) = make().cuda(), on_device(shape)
    twin, expected = copy.deepcopy(layer), step(layer, x, dy)
    found = step(twin.to("cuda:1"), x.to("cuda:1"), dy.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_like(found, expected)


WITHOUT_A_COMPILER = """
import warnings, torch, normkit.torch as nk
x = torch.randn(4, 8, device="cuda", requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for name in ("BatchNorm1d", "LayerNorm"):
        ours, theirs = (getattr(source, name)(8).cuda()(x) for source in (nk, torch.nn))
        torch.testing.assert_close(ours, theirs)
        ours.sum().backward()
print(*(warning.message for warning in caught if "normkit" in str(warning.message)), sep="\\n")
"""


def test_without_a_compiler_pytorch_takes_over_with_one_warning(tmp_path):
    environment = {**os.environ, "NORMKIT_CUDA_PATH": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    (warning,) = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert "leaves cuda:0 to PyTorch's own operators" in warning and "cannot find NVRTC" in warning


@pytest.mark.parametrize("rows", [4, 40000])
def test_a_batch_that_is_not_finite_or_empty_leaves_its_statistics(rows, engine_only):
    layer, x = nk.BatchNorm1d(2).cuda(), torch.ones(rows, 2, device="cuda")
    x[1, 0] = torch.inf
    assert layer(x)[:, 0].isnan().all()
    layer(x[:0])
    layer(x, mask=torch.zeros(rows, 1, dtype=torch.bool, device="cuda"))
    assert_like((layer.running_mean.tolist(), layer.running_var.tolist()), ([0.0, 0.1], [1.0, 0.9]))
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("offsets", [[0, 5000, 20, 3000], [-7, 2**31 - 1, 3], [2999, 0], [0, 1]])
def test_bad_offsets_stay_in_bounds(offsets, dtype, engine_only):
    # An access out of bounds would meet the NaN around x, or the sanitizer.
    x = torch.full((9000, 8), torch.nan, device="cuda")[3000:6000].normal_().requires_grad_()
    weight = torch.ones(8, device="cuda", requires_grad=True)
    y = NF.group_norm(x, 2, weight, offsets=torch.tensor(offsets, dtype=dtype, device="cuda"))
    assert torch.autograd.grad(y, [x, weight], torch.ones_like(y))[1].isfinite().all()


def test_columns_of_a_wider_matrix(engine_only):
    layer, x = nk.SparseBatchNorm(8, leakiness=0).cuda(), torch.randn(33, 8, device="cuda")
    joined = torch.full((33, 20), 7.0, device="cuda")
    with torch.no_grad():
        layer(x, out=joined[:, 3:11])
        assert_like(joined[:, 3:11], layer(x))
    assert (joined[:, :3] == 7).all() and (joined[:, 11:] == 7).all()


def test_mixed_devices_are_an_error():
    x = torch.randn(4, 3)
    with pytest.raises(ValueError, match="weight: expected the device of x"):
        NF.layer_norm(x.cuda(), (3,), torch.ones(3))
    with pytest.raises(ValueError, match="mask: expected the device of x"):
        NF.group_norm(x, 1, mask=torch.ones(4, 1, dtype=torch.bool, device="cuda"))


def test_a_new_row_count_compiles_nothing():
    if "NORMKIT_CACHE_DIR" not in os.environ or "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("it needs a kernel cache of its own in NORMKIT_CACHE_DIR")
    layers = [nk.SparseBatchNorm(32), nk.LayerNorm(32), nk.DataNorm(32)]
    counts = []
    for rows in (7, 2, 1, 1000, 33333, 2_000_001, 0):
        for layer in layers:
            step(layer.cuda(), *on_device((rows, 32)))
        counts.append(len(list(Path(os.environ["NORMKIT_CACHE_DIR"]).iterdir())))
    assert counts[0] > 0 and len(set(counts)) == 1


@pytest.mark.parametrize("kind", ["batch", "layer", "planes"])
def test_huge_tensors_past_32_bit_offsets(kind, engine_only):
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("it needs 40 GB of free device memory")
    # Every repeat of the block has the block's own statistics.
    block, repeats = torch.randn(2, 1, 1024, 512, device="cuda").half(), 8193
    layer = {
        "batch": nk.BatchNorm1d(512, activation="relu"),
        "layer": nk.LayerNorm(512),
        "planes": nk.BatchNorm1d(1024, activation="relu"),
    }[kind].cuda()

    def shaped(tensor):
        return tensor if kind == "planes" else tensor.flatten(0, 1)

    y, dx, dweight, _ = step(layer, *map(shaped, block))
    huge = step(layer, *(shaped(part.repeat(repeats, 1, 1)) for part in block))
    for found, expected in zip(huge, (y, dx), strict=False):
        found = found.view(repeats, -1)
        for extreme in (found.amin(0), found.amax(0)):
            torch.testing.assert_close(extreme, expected.flatten(), rtol=2e-3, atol=1e-3)
    assert_like(huge[2] / repeats, dweight)
    del huge, found
    torch.cuda.empty_cache()
