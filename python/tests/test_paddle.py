"""DataNorm against results that scripts/record_paddle.py recorded from Paddle 2.6.2."""

import json
from pathlib import Path

import numpy as np
import pytest

import normkit.numpy

CASES = json.loads((Path(__file__).parent / "data/paddle.json").read_text())["cases"]
SUMMARY = ["batch_size", "batch_sum", "batch_square_sum"]

# Paddle's operator takes only matrices, so higher ranks hold the same rows as their positions.
POSITIONS = {3: (2, -1), 4: (2, 2, -1), 5: (2, 2, -1, 2)}


def describe(case):
    rows, columns = case["shape"]
    settings = f"slots{case['slot_dim']}-affine{case['affine']}-steps{len(case['steps'])}"
    return f"{case['dtype']}-{rows}x{columns}-{settings}"


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=describe)


class NumpyLayer:
    def __init__(self, case):
        start = case["start"]
        self.summary = normkit.numpy.Summary(*(np.array(start[name]) for name in SUMMARY))
        self.options = {"eps": case["eps"], "decay": case["decay"], "slot_dim": case["slot_dim"]}
        if case["affine"]:
            self.options |= {key: np.array(start[key], case["dtype"]) for key in ["weight", "bias"]}

    def forward(self, x, **options):
        return normkit.numpy.data_norm(x, *self.summary, training=True, **self.options, **options)

    def step(self, x, dy):
        found = {"means": self.summary.means, "scales": self.summary.scales}
        saved = normkit.numpy.Saved()
        found["y"] = self.forward(x, saved=saved)
        return found | normkit.numpy.backward(saved, dy)._asdict()


class TorchLayer:
    def __init__(self, case):
        self.torch = torch = pytest.importorskip("torch")
        from normkit.torch import DataNorm

        settings = {name: case[name] for name in ["eps", "slot_dim", "decay", "affine"]}
        self.layer = DataNorm(case["shape"][1], **settings).to(getattr(torch, case["dtype"]))
        self.layer.load_state_dict({key: torch.tensor(v) for key, v in case["start"].items()})

    @property
    def summary(self):
        return [getattr(self.layer, name).numpy() for name in SUMMARY]

    def forward(self, x):
        with self.torch.no_grad():
            return self.layer(self.torch.from_numpy(x)).numpy()

    def step(self, x, dy):
        layer, x = self.layer, self.torch.from_numpy(x).requires_grad_()
        found = {"means": layer.means, "scales": layer.scales}
        found["y"] = layer(x)
        layer.zero_grad()
        found["y"].backward(self.torch.from_numpy(dy))
        found |= {f"d{name}": leaf.grad for name, leaf in [("x", x), *layer.named_parameters()]}
        return {name: tensor.detach().numpy() for name, tensor in found.items()}


interfaces = pytest.mark.parametrize("make_layer", [NumpyLayer, TorchLayer], ids=["numpy", "torch"])


def recorded_steps(case):
    """Each step's arrays, with Paddle's increment and the summary that follows from it."""
    summary = np.array([case["start"][name] for name in SUMMARY])
    for step in case["steps"]:
        arrays = {name: np.array(values, case["dtype"]) for name, values in step.items()}
        arrays |= {name: arrays[name].reshape(case["shape"]) for name in ["x", "dy", "y", "dx"]}
        increment = np.array([step[f"d{name}"] for name in SUMMARY])
        summary = case["decay"] * summary + increment
        yield arrays | {"increment": increment, "summary": summary}


def live_values(case, x):
    width = case["slot_dim"]
    return np.repeat(x[:, ::width] != 0, width, axis=1) if width > 0 else np.ones(x.shape, bool)


def assert_close(case, found, recorded, name):
    bound = {"float32": 1e-5, "float64": 1e-12}[case["dtype"]]
    # Paddle holds eps as an f32 even beside f64 data, and multiplies it by the count in f32.
    if name in ("increment", "summary") or len(case["steps"]) > 1:
        bound += case["shape"][0] * case["eps"] * np.finfo(np.float32).eps.item()
    np.testing.assert_allclose(found, recorded, rtol=bound, atol=bound, err_msg=name)


def assert_steps_match(case, layer, arrange=lambda matrix: matrix):
    for paddle in recorded_steps(case):
        found = layer.step(arrange(paddle["x"]), arrange(paddle["dy"]))
        assert found["y"].dtype == found["dx"].dtype == case["dtype"]
        assert_close(case, found["y"], arrange(paddle["y"]), "y")
        live = live_values(case, paddle["x"])
        assert_close(case, found["dx"], arrange(paddle["dx"] * live), "dx")
        for name in ["means", "scales", *(["dweight", "dbias"] if case["affine"] else [])]:
            assert_close(case, found[name], paddle[name], name)
        assert_close(case, layer.summary, paddle["summary"], "summary")


@interfaces
@each(CASES)
def test_training_steps_match(make_layer, case):
    assert_steps_match(case, make_layer(case))


@interfaces
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("rank", POSITIONS)
@each([case for case in CASES if case["shape"][0] % 8 == 0])
def test_higher_ranks_match_the_matrix_of_their_positions(make_layer, case, rank, channels_last):
    def arrange(matrix):
        tensor = np.moveaxis(matrix.reshape(*POSITIONS[rank], matrix.shape[1]), -1, 1)
        return tensor if channels_last else tensor.copy()

    assert_steps_match(case, make_layer(case), arrange)


@each(CASES)
def test_increments_match_and_leave_the_summary_alone(case):
    layer, paddle = NumpyLayer(case), next(recorded_steps(case))
    increment = np.empty_like(paddle["increment"])
    layer.forward(paddle["x"], increment=increment)
    assert_close(case, increment, paddle["increment"], "increment")
    np.testing.assert_array_equal(layer.summary, NumpyLayer(case).summary)


@interfaces
@each(CASES)
def test_unlike_paddle_the_summary_needs_no_backward_pass(make_layer, case):
    layer = make_layer(case)
    for paddle in recorded_steps(case):
        layer.forward(paddle["x"])
        assert_close(case, layer.summary, paddle["summary"], "summary")


@interfaces
@each([case for case in CASES if case["slot_dim"] > 0])
def test_unlike_paddle_dead_slots_never_get_a_gradient(make_layer, case):
    paddle = next(recorded_steps(case))
    dead = ~live_values(case, paddle["x"])
    assert dead.any()
    assert paddle["dx"][dead].any() != case["affine"], "Paddle zeroes them only if it has a weight"
    assert not make_layer(case).step(paddle["x"], paddle["dy"])["dx"][dead].any()
