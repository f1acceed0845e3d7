"""Records results of Paddle's `data_norm`, which python/tests/test_paddle.py compares with ours.

Releases after 2.6 dropped the operator, so this runs in an environment of its own:

    uv venv --python 3.11 ~/.cache/normkit/paddle
    uv pip install --python ~/.cache/normkit/paddle paddlepaddle==2.6.2 "numpy<2" setuptools
    ~/.cache/normkit/paddle/bin/python scripts/record_paddle.py
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import paddle

RECORDING = Path(__file__).parents[1] / "python/tests/data/paddle.json"
SUMMARY = ["batch_size", "batch_sum", "batch_square_sum"]


@dataclass(frozen=True)
class Setting:
    shape: tuple[int, int]
    """Paddle documents ranks 2 to 5, but its operator takes only matrices."""
    dtype: str
    slot_dim: int = -1
    affine: bool = False
    eps: float = 1e-4
    decay: float = 0.9999999
    steps: int = 1


class Operator:
    """`data_norm`, and its gradient if asked for, on variables that stay in place between runs."""

    def __init__(self, setting: Setting, backward: bool = True) -> None:
        paddle.enable_static()
        self._scope = paddle.static.Scope()
        self._executor = paddle.static.Executor(paddle.CPUPlace())
        self._program = paddle.static.Program()
        with paddle.static.program_guard(self._program, paddle.static.Program()):
            x, dy = (paddle.static.data(name, setting.shape, setting.dtype) for name in ["x", "dy"])
            x.stop_gradient = False
            y = paddle.static.nn.data_norm(
                x,
                name="norm",
                epsilon=setting.eps,
                param_attr={},
                slot_dim=setting.slot_dim,
                enable_scale_and_shift=setting.affine,
            )
        block = self._program.global_block()
        forward = block.ops[-1]
        self._names = {"x": "x", "dy": "dy", "y": y.name}
        self._names |= {"means": forward.output("Means")[0], "scales": forward.output("Scales")[0]}
        self._names |= {name: f"norm.{name}" for name in SUMMARY}
        if setting.affine:
            self._names |= {"weight": "norm.scale_w", "bias": "norm.bias"}
        if backward:
            # Paddle hands out the increments as if they were the summary's gradients.
            sources = ["x", *SUMMARY, *(["weight", "bias"] if setting.affine else [])]
            variables = [block.var(self._names[name]) for name in sources]
            gradients = paddle.static.gradients([y], variables, [dy])
            self._names |= {f"d{name}": g.name for name, g in zip(sources, gradients, strict=True)}
        for name in self._names.values():
            block.var(name).persistable = True

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> np.ndarray:
        return np.array(self._scope.var(self._names[name]).get_tensor())

    def __setitem__(self, name: str, value: np.ndarray) -> None:
        self._scope.var(self._names[name]).get_tensor().set(value, paddle.CPUPlace())

    def run(self) -> None:
        self._executor.run(self._program, scope=self._scope, use_program_cache=True)


def settings() -> list[Setting]:
    return [
        setting
        for dtype in ["float32", "float64"]
        for setting in [
            Setting((1, 4), dtype),
            Setting((24, 3), dtype),
            Setting((24, 3), dtype, affine=True),
            Setting((5, 9), dtype, slot_dim=3),
            Setting((5, 6), dtype, slot_dim=2, affine=True),
            Setting((8, 3), dtype, eps=1e-3, decay=0.9, steps=4),
            Setting((4, 4), dtype, slot_dim=2, decay=0.5, steps=3),
        ]
    ]


def record(setting: Setting, rng: np.random.Generator) -> dict:
    def draw(low: int, high: int, shape: tuple[int, ...]) -> np.ndarray:
        """Eighths, which every type holds exactly and JSON writes in a few digits."""
        return (rng.integers(8 * low, 8 * high, shape) / 8).astype(setting.dtype)

    columns = setting.shape[1:]
    operator = Operator(setting)
    start = {
        "batch_size": draw(5, 20, columns),
        "batch_sum": draw(-20, 20, columns),
        "batch_square_sum": draw(5, 80, columns),
    }
    if setting.affine:
        start |= {"weight": draw(1, 3, columns), "bias": draw(-2, 2, columns)}
    for name, value in start.items():
        operator[name] = value

    steps = []
    for _ in range(setting.steps):
        x = draw(-4, 6, setting.shape)
        if setting.slot_dim > 0:
            shows = x[:, :: setting.slot_dim]
            shows[rng.random(shows.shape) < 0.4] = 0
            shows[0] = 1
            shows[:, 2:] = 0  # A third slot is dead in every row.
        operator["x"], operator["dy"] = x, draw(-2, 2, setting.shape)
        operator.run()
        names = ["x", "dy", "y", "means", "scales", "dx", "dweight", "dbias"]
        names += [f"d{name}" for name in SUMMARY]
        steps.append({name: operator[name].ravel().tolist() for name in names if name in operator})
        # On the CPU, Paddle leaves this update to its parameter server.
        for name in SUMMARY:
            operator[name] = setting.decay * operator[name] + operator[f"d{name}"]
    start_lists = {name: value.tolist() for name, value in start.items()}
    return asdict(setting) | {"start": start_lists, "steps": steps}


def main() -> None:
    rng = np.random.default_rng(0)
    cases = ",\n".join(json.dumps(record(setting, rng)) for setting in settings())
    RECORDING.write_text(f'{{"paddle": "{paddle.__version__}", "cases": [\n{cases}\n]}}\n')


if __name__ == "__main__":
    main()
