"""Translates a JAX function into a few operations on flat arrays of floats.

Whole numbers and truth values are floats too. A value is an array of slots, each one place in one
node's result. So what only moves data about is done here, and so is all that is constant.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from simple_rl.core.errors import UsageError

# Each acts elementwise, and an input of size 1 is broadcast.
ELEMENTWISE = ("add", "sub", "mul", "div", "max", "min", "lt", "le", "eq", "where")
FUNCTIONS = ("abs", "exp", "log", "sqrt", "tanh", "floor", "round")
MOVES = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split"),
    *("concatenate", "stack", "unstack", "pad", "stop_gradient", "copy"),
)
REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "largest", "argmax": "argmax"}
PLACES = 2**32  # A slot is its node's number times this, plus its place.


class Node(NamedTuple):
    """Beside the elementwise ones, the operations and their details are:

    input: its number. constant: its values. take: indices into its inputs, laid end to end.
    matmul: (groups, rows, inner, columns). sum, largest and argmax: (rows, width).
    """

    operation: str
    size: int
    inputs: tuple[int, ...] = ()
    details: Any = None


class Program(NamedTuple):
    nodes: dict[int, Node]  # In an order in which they can be computed.
    outputs: list[int]


class Slots(np.ndarray[Any, Any]):
    """Any other array is a constant."""


def translate(function: Callable[..., Sequence[Any]], *sizes: int) -> Program:
    builder = _Builder()
    inputs = [builder.add(Node("input", size, (), n), (size,)) for n, size in enumerate(sizes)]
    traced = jax.make_jaxpr(function)(*(np.zeros(size, np.float32) for size in sizes))
    outputs = [builder.node(x, whole=True) for x in builder.run(traced, inputs)]
    needed = {*outputs}
    for number in reversed(range(len(builder.nodes))):
        needed.update(builder.nodes[number].inputs if number in needed else ())
    return Program({number: builder.nodes[number] for number in sorted(needed)}, outputs)


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node, shape: Sequence[int]) -> Slots:
        self.nodes.append(node)
        return ((len(self.nodes) - 1) * PLACES + np.arange(node.size)).reshape(shape).view(Slots)

    def slots(self, value: Any) -> Slots:
        if isinstance(value, Slots):
            return value
        values = np.asarray(value).astype(np.float32)
        return self.add(Node("constant", values.size, (), values.ravel()), values.shape)

    def node(self, value: Any, whole: bool = False) -> int:
        """One whose result is the value, row by row. Unless `whole`, one element may serve all."""
        flat = value.ravel() if isinstance(value, Slots) else np.ravel(value)
        slots = np.asarray(self.slots(flat if whole or (flat != flat[0]).any() else flat[:1]))
        sources, which = np.unique(slots // PLACES, return_inverse=True)
        sizes = [self.nodes[source].size for source in sources]
        indices = np.cumsum([0, *sizes])[which] + slots % PLACES
        if len(sources) == 1 and np.array_equal(indices, np.arange(sizes[0])):
            return int(sources[0])
        self.add(Node("take", len(slots), tuple(sources.tolist()), indices), slots.shape)
        return len(self.nodes) - 1

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(variables: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in variables]

        for equation in jaxpr.eqns:
            results = self._equation(equation, read(equation.invars))
            results = results if equation.primitive.multiple_results else [results]
            for variable, result in zip(equation.outvars, results, strict=True):
                shape, kind = variable.aval.shape, variable.aval.dtype
                values[variable] = result if math.prod(shape) else np.zeros(shape, kind)
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, inputs: list[Any]) -> Any:
        name, settings = equation.primitive.name, equation.params
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            return self.run(settings.get("jaxpr") or settings["call_jaxpr"], inputs)
        if not any(isinstance(x, Slots) for x in inputs):
            return jax.tree.map(np.asarray, equation.primitive.bind(*inputs, **settings))
        if name in MOVES:
            return self._moved(lambda *x: equation.primitive.bind(*x, **settings), inputs)
        if name == "gather" and not isinstance(inputs[1], Slots):
            clipping = settings | {"mode": jax.lax.GatherScatterMode.CLIP, "fill_value": None}
            return self._moved(
                lambda x: equation.primitive.bind(x, inputs[1], **clipping), inputs[:1]
            )
        if name in REDUCTIONS:
            return self._reduced(REDUCTIONS[name], inputs[0], settings["axes"])
        if name == "dot_general":
            return self._product(inputs[0], inputs[1], settings["dimension_numbers"])
        result = equation.outvars[0].aval
        if simpler := _simpler(name, settings, equation.invars[0].aval.dtype, result.dtype):
            shapes = [jax.ShapeDtypeStruct(np.shape(x), jnp.float32) for x in inputs]
            floats = [x if isinstance(x, Slots) else np.asarray(x, np.float32) for x in inputs]
            return self.run(jax.make_jaxpr(simpler)(*shapes), floats)[0]
        if name == "convert_element_type":
            return inputs[0]
        if name == "select_n" and len(inputs) == 3:
            name, inputs = "where", [inputs[0], inputs[2], inputs[1]]
        if name not in (*ELEMENTWISE, *FUNCTIONS):
            raise UsageError(f"the policy uses the operation {name!r}, which cannot be exported")
        spread = [np.broadcast_to(x, result.shape, subok=True) for x in inputs]
        if not (size := math.prod(result.shape)):
            return None
        operands = tuple(map(self.node, spread))
        if all(self.nodes[x].size < size for x in operands):
            return np.broadcast_to(self.add(Node(name, 1, operands), ()), result.shape, subok=True)
        return self.add(Node(name, size, operands), result.shape)

    def _moved(self, move: Callable[..., Any], inputs: list[Any]) -> Any:
        """JAX moves the places' numbers, which fit in its 32 bits."""
        slots = [self.slots(x) for x in inputs]
        ends = np.cumsum([x.size for x in slots])
        numbers = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
        moved = move(*(each.reshape(x.shape) for each, x in zip(numbers, slots, strict=True)))
        joined = np.concatenate([x.ravel() for x in slots])
        return jax.tree.map(lambda x: np.asarray(joined[np.asarray(x)]).view(Slots), moved)

    def _reduced(self, operation: str, value: Slots, axes: Sequence[int]) -> Slots:
        last = np.moveaxis(value, axes, range(-len(axes), 0))
        shape = last.shape[: last.ndim - len(axes)]
        details = math.prod(shape), value.size // math.prod(shape)
        return self.add(Node(operation, details[0], (self.node(last, whole=True),), details), shape)

    def _product(self, left: Any, right: Any, axes: Any) -> Slots:
        (left_inner, right_inner), (left_groups, right_groups) = axes
        rows = [n for n in range(left.ndim) if n not in (*left_inner, *left_groups)]
        columns = [n for n in range(right.ndim) if n not in (*right_inner, *right_groups)]
        sides = (left, left_groups), (left, rows), (left, left_inner), (right, columns)
        shapes = [[x.shape[n] for n in chosen] for x, chosen in sides]
        left = left.transpose([*left_groups, *rows, *left_inner])
        right = right.transpose([*right_groups, *right_inner, *columns])
        operands = self.node(left, whole=True), self.node(right, whole=True)
        shape = [*shapes[0], *shapes[1], *shapes[3]]
        return self.add(
            Node("matmul", math.prod(shape), operands, tuple(map(math.prod, shapes))), shape
        )


def _simpler(name: str, settings: Any, before: Any, after: Any) -> Callable[..., Any] | None:
    """The same in simpler operations, on floats."""
    whole = np.dtype(after).kind in "iu"
    if name == "convert_element_type" and after == np.bool_ and before != np.bool_:
        return lambda x: 1 - (x == 0) * 1.0
    if name == "convert_element_type" and whole and np.dtype(before).kind not in "biu":
        return _truncated
    if name == "div" and whole:
        return lambda x, y: _truncated(x / y)
    if name == "integer_pow" and settings["y"] < 1:
        return None
    rewrites: dict[str, Callable[..., Any]] = {
        "neg": lambda x: 0 - x,
        "sign": lambda x: (x > 0) * 1.0 - (x < 0),
        "rem": lambda x, y: x - y * _truncated(x / y),
        "square": lambda x: x * x,
        "integer_pow": lambda x: math.prod([x] * settings["y"]),
        "rsqrt": lambda x: 1 / jnp.sqrt(x),
        "log1p": lambda x: jnp.log(1 + x),
        "logistic": lambda x: 0.5 + 0.5 * jnp.tanh(x / 2),
        "gt": lambda x, y: y < x,
        "ge": lambda x, y: y <= x,
        "ne": lambda x, y: 1 - (x == y) * 1.0,
        "is_finite": lambda x: jnp.abs(x) <= np.finfo(np.float32).max,
        "not": lambda x: 1 - x,
        "and": jnp.minimum,
        "or": jnp.maximum,
        "reduce_and": lambda x: (1 - x).sum(settings["axes"]) == 0,
        "reduce_or": lambda x: x.max(settings["axes"]),
        "gather": lambda table, index: (index == jnp.arange(len(table) * 1.0)) * 1.0 @ table,
        "conv_general_dilated": lambda x, kernel: _convolved(x, kernel, settings["padding"]),
    }
    return rewrites.get(name)


def _truncated(x: Any) -> Any:
    return jnp.sign(x) * jnp.floor(jnp.abs(x))


def _convolved(x: Any, kernel: Any, padding: Any) -> Any:
    """As in `networks.convolutions`: channels last, and a stride of 1."""
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    rows, columns = (x.shape[axis + 1] + 1 - kernel.shape[axis] for axis in (0, 1))
    shifted = [x[:, i : i + rows, j : j + columns] for i, j in np.ndindex(kernel.shape[:2])]
    return jnp.concatenate(shifted, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])
