"""ONNX Runtime, on the graph that an exporter would write. It runs inference only."""

from itertools import count

import numpy as np
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from ..cases import BATCH_NORMS, EPS, LEAK
from ..inputs import Inputs
from .arrays import Arrays, array_runner, arrays_like_x, to_array
from .base import Runner, UnsupportedError


class _Graph:
    def __init__(self) -> None:
        self.nodes, self.constants, self._numbers = [], [], count()

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        """Appends a node, with arrays as its constants, and returns its output's name."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"value{next(self._numbers)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(value, f"constant{next(self._numbers)}"))
        return self.constants[-1].name


def _norm(graph: _Graph, data: Inputs, dtype: np.dtype) -> str:
    case, rank = data.case, data.x.ndim
    weight, bias, mean, variance = (
        None if vector is None else to_array(vector).astype(dtype)
        for vector in [data.weight, data.bias, data.mean, data.variance]
    )
    if case.norm == "layer":
        return graph.add("LayerNormalization", "x", weight, bias, epsilon=EPS)
    if case.norm == "rms":
        return graph.add("RMSNormalization", "x", weight, epsilon=EPS)
    if case.norm in BATCH_NORMS:
        if case.layout == "first" and rank > 2:
            return graph.add("BatchNormalization", "x", weight, bias, mean, variance, epsilon=EPS)
        # That operator has no channels-last form, and works a value at a time on a matrix.
        scale = (weight / np.sqrt(variance + EPS)).astype(dtype)
        return graph.add("Add", graph.add("Mul", "x", scale), bias - mean * scale)

    z = "x"
    if case.layout == "last":
        z = graph.add("Transpose", z, perm=[0, rank - 1, *range(1, rank - 1)])
    if case.norm == "instance":
        z = graph.add("InstanceNormalization", z, weight, bias, epsilon=EPS)
    else:
        ones, per_channel = np.ones(case.groups, dtype), [-1] + [1] * (rank - 2)
        z = graph.add("Reshape", z, np.array([0, case.groups, -1]))
        z = graph.add("InstanceNormalization", z, ones, 0 * ones, epsilon=EPS)
        z = graph.add("Reshape", z, np.array(case.shape))
        z = graph.add("Mul", z, weight.reshape(per_channel))
        z = graph.add("Add", z, bias.reshape(per_channel))
    return graph.add("Transpose", z, perm=[0, *range(2, rank), 1]) if case.layout == "last" else z


def _session(data: Inputs, feeds: Arrays) -> onnxruntime.InferenceSession:
    graph, x = _Graph(), feeds["x"]
    z = _norm(graph, data, x.dtype)
    if data.case.residual:
        z = graph.add("Add", z, "residual")
    y = {
        None: lambda: z,
        "relu": lambda: graph.add("Relu", z),
        "relu6": lambda: graph.add("Clip", z, np.array(0, x.dtype), np.array(6, x.dtype)),
        "leaky_relu": lambda: graph.add("LeakyRelu", z, alpha=LEAK),
        "tanh": lambda: graph.add("Tanh", z),
        "silu": lambda: graph.add("Mul", z, graph.add("Sigmoid", z)),
    }[data.case.activation]()

    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    *inputs, output = (
        helper.make_tensor_value_info(name, element, x.shape) for name in [*feeds, y]
    )
    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "norm", inputs, [output], graph.constants),
        opset_imports=[helper.make_opsetid("", 23)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options)
    except errors.NotImplemented as error:
        raise UnsupportedError(f"no {data.case.dtype} kernel") from error


def onnx_runtime(data: Inputs) -> Runner | None:
    case = data.case
    if case.training or case.is_extended or case.masked or case.packed or case.norm == "data":
        return None
    feeds = arrays_like_x(data)
    session, y = _session(data, feeds), np.empty_like(feeds["x"])
    binding = session.io_binding()
    kind = ("cpu", 0, helper.np_dtype_to_tensor_dtype(y.dtype), y.shape)
    for name, array in feeds.items():
        binding.bind_input(name, *kind, array.ctypes.data)
    binding.bind_output(session.get_outputs()[0].name, *kind, y.ctypes.data)
    outputs = {"y": y}
    return array_runner(case, lambda: session.run_with_iobinding(binding) or outputs)
