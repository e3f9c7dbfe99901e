"""A description as an ONNX model. Each node's result is [batch, size]."""

import json
import math
from typing import Any

import numpy as np

from simple_rl.core.errors import missing_extra
from simple_rl.export.description import Description
from simple_rl.export.program import Node

try:
    from onnx import TensorProto, helper, numpy_helper
except ImportError as error:
    raise missing_extra("export to ONNX", "onnx") from error

OPSET, FORMAT = 13, 7  # Old enough for the runtimes on boards.
INPUTS, OUTPUTS = ("observation", "state"), ("action", "next_state", "refused")
COMPARISONS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}


def content(description: Description, name: str, batch: int | None) -> bytes:
    graph, results = _Graph(batch), dict[int, str]()
    for number, node in description.program.nodes.items():
        results[number] = graph.result(node, [results[x] for x in node.inputs])
    for output, number in zip(OUTPUTS, description.program.outputs, strict=True):
        graph.nodes.append(helper.make_node("Identity", [graph.batched(results[number])], [output]))
    observations, actions, state = description.sizes
    inputs, outputs = (
        [
            helper.make_tensor_value_info(each, TensorProto.FLOAT, [batch or "batch", size])
            for each, size in zip(names, sizes, strict=True)
        ]
        for names, sizes in ((INPUTS, (observations, state)), (OUTPUTS, (actions, state, 1)))
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, name, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=FORMAT,
        producer_name="simple-rl",
    )
    metadata = {key: json.dumps(x, ensure_ascii=False) for key, x in _metadata(description).items()}
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())


def _metadata(description: Description) -> dict[str, Any]:
    observations = description.observations
    actions = description.actions
    period = description.period
    return {
        "observation": [x.name for x in observations],
        "action": [x.name for x in actions],
        "accepted": [[x.low, x.high] for x in observations],
        "bounds": [[x.low, x.high] for x in actions],
        "rates": [x.rate if math.isfinite(x.rate) else None for x in actions],
        "period": period and period.length,
        "period_unit": period and period.unit,
        "action_repeat": description.action_repeat,
        "verdict": description.verdict,
    }


class _Graph:
    def __init__(self, batch: int | None) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._column = [batch, 1] if batch else self.apply("Shape", self._taken(INPUTS[1], [0]))

    def apply(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(np.array(x, np.int64)) for x in inputs]
        self.nodes.append(helper.make_node(operation, names, [f"v{len(self.nodes)}"], **attributes))
        return f"v{len(self.nodes) - 1}"

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(values, f"c{len(self.constants)}"))
        return f"c{len(self.constants) - 1}"

    def batched(self, name: str) -> str:
        """A constant has one row, which serves any batch in arithmetic, but not in a join."""
        return self.apply("Expand", name, self._column)

    def result(self, node: Node, inputs: list[str]) -> str:
        apply, details = self.apply, node.details
        match node.operation:
            case "input":
                return str(INPUTS[details])
            case "constant":
                return self.constant(details[None])
            case "take":
                joined = (
                    apply("Concat", *map(self.batched, inputs), axis=1) if inputs[1:] else inputs[0]
                )
                return self._taken(joined, details)
            case "matmul":
                groups, rows, inner, columns = details
                left = apply("Reshape", inputs[0], [-1, groups, rows, inner])
                right = apply("Reshape", inputs[1], [-1, groups, inner, columns])
                return apply("Reshape", apply("MatMul", left, right), [-1, node.size])
            case "sum":
                return apply("ReduceSum", self._rows(inputs[0], details), [2], keepdims=0)
            case "largest":
                return apply("ReduceMax", self._rows(inputs[0], details), axes=[2], keepdims=0)
            case "argmax":
                index = apply("ArgMax", self._rows(inputs[0], details), axis=2, keepdims=0)
                return apply("Cast", index, to=TensorProto.FLOAT)
            case "where":
                return apply("Where", apply("Cast", inputs[0], to=TensorProto.BOOL), *inputs[1:])
            case name if name in COMPARISONS:
                return apply("Cast", apply(COMPARISONS[name], *inputs), to=TensorProto.FLOAT)
        return apply(node.operation.capitalize(), *inputs)

    def _taken(self, name: str, indices: Any) -> str:
        """With a further axis, since OpenCV 4 cannot gather along the last one."""
        inputs = self.apply("Unsqueeze", name, [2]), self.constant(np.asarray(indices, np.int32))
        return self.apply("Flatten", self.apply("Gather", *inputs, axis=1))

    def _rows(self, name: str, shape: tuple[int, int]) -> str:
        return self.apply("Reshape", name, [-1, *shape])
