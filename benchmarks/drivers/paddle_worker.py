"""Times Paddle's `data_norm` in Paddle's environment. benchmarks/engines/paddle.py starts it.

Each line of input is a request, and each line of output the seconds that it took.
"""

import json
import sys
from timeit import timeit

import numpy as np
from scripts.record_paddle import SUMMARY, Operator, Setting


def _operator(arrays: dict[str, np.ndarray], slot_dim: int, rows: slice) -> Operator:
    x = arrays["x"][rows]
    operator = Operator(Setting(x.shape, x.dtype.name, slot_dim), backward="dy" in arrays)
    for name in arrays.keys() & {"x", "dy"}:
        operator[name] = arrays[name][rows]
    for name, values in zip(SUMMARY, arrays["summary"], strict=True):
        operator[name] = values.astype(x.dtype)
    operator.run()
    return operator


def main() -> None:
    for request in map(json.loads, sys.stdin):
        if "path" in request:
            arrays = dict(np.load(request["path"]))
            whole = _operator(arrays, request["slot_dim"], slice(None))
            one_row = _operator(arrays, request["slot_dim"], slice(1))
            np.savez(
                request["path"], **{name: whole[name] for name in ["y", "dx"] if name in whole}
            )
        # One row's time is the executor's, which is not charged to the operator.
        seconds = timeit(whole.run, number=request["calls"])
        overhead = timeit(one_row.run, number=request["calls"])
        print(max(seconds - overhead, 0), flush=True)


if __name__ == "__main__":
    main()
