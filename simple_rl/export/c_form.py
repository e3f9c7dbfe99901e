"""A description as C99 that needs only math.h, and its header."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simple_rl.export.description import Description, Dimension
from simple_rl.export.program import Node, Program
from simple_rl.policies.range_check import NO_DATA
from simple_rl.spaces.fields import LARGEST

SIGNATURE = "int {}_act(float *state, const float *observation, float *action)"
MOST_RUNS = 8  # Of a copy. One that is less regular reads a table of indices.
MOST_ON_STACK = 8192  # Bytes of scratch. More than this is static.
FRAME_BYTES = 1024
FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "max": "{0} > {1} || isnan({0}) ? {0} : {1}",
    "min": "{0} < {1} || isnan({0}) ? {0} : {1}",
    "lt": "{} < {} ? 1.0f : 0.0f",
    "le": "{} <= {} ? 1.0f : 0.0f",
    "eq": "{} == {} ? 1.0f : 0.0f",
    "where": "{} > 0.5f ? {} : {}",
    "abs": "fabsf({})",
    "round": "rintf({})",
    **{name: f"{name}f({{}})" for name in ("exp", "log", "sqrt", "tanh", "floor")},
}
MARK = "/* A policy, written by simple-rl"  # How each of our files begins.
HEADER = """\
{mark}. Call {name}_act once in each step.
 *
 * Verdict: {verdict}
 * Period: {period}
 * Actions:
{action_lines}
 * Observations, and the values that are accepted:
{observation_lines}
 *
 * A state of zeros starts an episode. To say where the actuators stand at the start, set state[0]
 * to 2, and put their positions after it. If another action than this one's was applied, as in
 * shadow mode, put it from state[1] on before the next call, and leave state[0] as it is.
 *
 * It returns 0, or 1 if it refuses to act: on an observation that is not finite, is outside the
 * values above, is {no_data:g} for "no data", or holds no class where one belongs. It then
 * repeats its last action, or at the start gives the middle of the range. Raise an alarm if that
 * goes on.
 *
 * {scratch}
 *
 * Do not compile it with -ffast-math, which removes those checks.
 */
#ifndef {NAME}_H
#define {NAME}_H

#include <math.h>

{macros}

#ifdef __cplusplus
extern "C"
#endif
{signature};

#endif
"""
ON_STACK = "It keeps nothing between calls but the state, so threads may call it at once."
STATIC = "Its {:,} bytes of scratch are static, not on the stack: only one call may run at a time."


def content(description: Description, name: str) -> tuple[str, str]:
    """The source, and the header. `name` is the prefix of all that they declare."""
    program, tables = description.program, list[str]()
    offsets, room = _laid_out(program)

    def at(number: int, index: str) -> str:
        node = program.nodes[number]
        index = index if node.size > 1 else "0"
        if node.operation == "input":
            return f"{('observation', 'state')[node.details]}[{index}]"
        if node.operation == "constant":
            return f"c{number}[{index}]"
        return f"v[{offsets[number]} + {index}]"

    lines: list[str] = []
    for number, node in program.nodes.items():
        if node.operation == "constant":
            tables.append(_table(f"float c{number}", map(_literal, node.details)))
        elif node.operation == "take":
            lines += _copies(number, node, program, at, tables)
        elif node.operation != "input":
            lines += _arithmetic(number, node, at)
    action, state, refused = program.outputs
    for output, number in (("action", action), ("state", state)):
        lines.append(f"{_loop('i', program.nodes[number].size)} {output}[i] = {at(number, 'i')};")
    scratch = f"{'static ' * (4 * room > MOST_ON_STACK)}float v[{room}];"
    unused = "(void)j, (void)k, (void)best;"
    body = [
        scratch,
        "long i, j = 0, k = 0, best = 0;",
        unused,
        *lines,
        f"return {at(refused, '0')} > 0.5f;",
    ]
    signature = SIGNATURE.format(name)
    source = [
        f"{MARK}. Its header says how to call it. */\n#include <math.h>",
        f"{signature};",
        *tables,
        "\n".join([signature, "{", *(f"    {line}" for line in body), "}\n"]),
    ]
    return "\n\n".join(source), _header(description, name, 4 * room)


def _header(description: Description, name: str, scratch: int) -> str:
    """`scratch` is in bytes."""
    observations = description.observations
    actions = description.actions
    period = description.period
    verdict, static = description.verdict or "none", scratch > MOST_ON_STACK
    macros = {
        **dict(zip(("OBSERVATIONS", "ACTIONS", "STATE"), description.sizes, strict=True)),
        "STACK_BYTES": FRAME_BYTES + scratch * (not static),
        "STATIC_BYTES": scratch * static,
        "VERDICT": _quoted(verdict),
        **({"PERIOD": _literal(period.length)} if period else {}),
        "ACTION_REPEAT": description.action_repeat,
        "OBSERVATION_NAMES": _initializer(_quoted(x.name) for x in observations),
        "ACTION_NAMES": _initializer(_quoted(x.name) for x in actions),
        "ACTION_LOW": _initializer(_literal(x.low) for x in actions),
        "ACTION_HIGH": _initializer(_literal(x.high) for x in actions),
        "ACTION_RATE": _initializer(_literal(x.rate) for x in actions),
    }
    return HEADER.format(
        mark=MARK,
        name=name,
        NAME=name.upper(),
        verdict=verdict,
        period=f"{period.length:g} {period.unit}" if period else "as in training",
        action_lines="\n".join(map(_comment, actions)),
        observation_lines="\n".join(map(_comment, observations)),
        no_data=NO_DATA,
        scratch=STATIC.format(scratch) if static else ON_STACK,
        macros="\n".join(f"#define {name.upper()}_{key} {x}" for key, x in macros.items()),
        signature=SIGNATURE.format(name),
    )


def _comment(element: Dimension) -> str:
    values = (
        f"{element.low:.12g} to {element.high:.12g}" if element.high < LARGEST else "any number"
    )
    rate = f", by at most {element.rate:.12g} in a step" * math.isfinite(element.rate)
    return f" *   {_quoted(element.name)}: {values}{rate}"


def _initializer(values: Iterable[str]) -> str:
    return "{ \\\n" + "".join(f"    {value}, \\\n" for value in values) + "}"


def _laid_out(program: Program) -> tuple[dict[int, int], int]:
    """Each result's place in one array, in the first gap that is free; and that array's size."""
    last_use = {x: number for number, node in program.nodes.items() for x in node.inputs}
    last_use |= dict.fromkeys(program.outputs, max(program.nodes) + 1)
    offsets: dict[int, int] = {}
    for number, node in program.nodes.items():
        if node.operation not in ("input", "constant"):
            alive, offset = (x for x in offsets if last_use[x] >= number), 0
            for other in sorted(alive, key=offsets.__getitem__):
                if offsets[other] < offset + node.size:
                    offset = offsets[other] + program.nodes[other].size
            offsets[number] = offset
    return offsets, max(offset + program.nodes[x].size for x, offset in offsets.items())


def _arithmetic(number: int, node: Node, at: Any) -> list[str]:
    result, first = at(number, "i"), node.inputs[0]
    if node.operation in FORMULAS:
        formula = FORMULAS[node.operation].format(*(at(x, "i") for x in node.inputs))
        return [f"{_loop('i', node.size)} {result} = {formula};"]
    if node.operation == "matmul":
        groups, rows, inner, columns = node.details
        left = at(first, f"i * {inner} + k")
        right = at(node.inputs[1], f"(i / {rows} * {inner} + k) * {columns} + j")
        return [
            f"{_loop('i', node.size)} {result} = 0.0f;",
            f"{_loop('i', groups * rows)} {_loop('k', inner)} {_loop('j', columns)}",
            f"    {at(number, f'i * {columns} + j')} += {left} * {right};",
        ]
    rows, width = node.details
    element, best = (at(first, f"i * {width} + {index}") for index in ("j", "best"))
    if node.operation == "sum":
        steps = [f"{result} = 0.0f;", f"{_loop('j', width)} {result} += {element};"]
    else:
        found = best if node.operation == "largest" else "(float)best"
        search = f"{_loop('j', width)} best = {element} > {best} ? j : best;" if width > 1 else ""
        steps = ["best = 0;", search, f"{result} = {found};"]
    return [f"{_loop('i', rows)} {{", *(f"    {step}" for step in steps), "}"]


def _copies(number: int, node: Node, program: Program, at: Any, tables: list[str]) -> Iterator[str]:
    first = 0
    for source in node.inputs:
        end = first + program.nodes[source].size
        places = np.flatnonzero((first <= node.details) & (node.details < end))
        pairs, first = np.stack([places, node.details[places] - first], axis=1), end
        if runs := _runs(pairs):
            for run in runs:
                strides = run[min(1, len(run) - 1)] - run[0]
                to, of = (f"{x} + i * {stride}" for x, stride in zip(run[0], strides, strict=True))
                yield f"{_loop('i', len(run))} {at(number, to)} = {at(source, of)};"
        else:
            name = f"t{number}_{source}"
            tables.append(_table(f"long {name}", map(str, pairs.ravel())))
            to, of = f"{name}[2 * i]", f"{name}[2 * i + 1]"
            yield f"{_loop('i', len(pairs))} {at(number, to)} = {at(source, of)};"


def _runs(pairs: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Stretches in which both indices go by even strides. None, if there would be too many."""
    runs: list[NDArray[np.int64]] = []
    while len(pairs) and len(runs) < MOST_RUNS:
        strides = np.diff(pairs, axis=0)
        length = 1 + int(np.argmax([*(strides != strides[:1]).any(1), True]))
        runs.append(pairs[:length])
        pairs = pairs[length:]
    return [] if len(pairs) else runs


def _loop(name: str, count: int) -> str:
    return f"for ({name} = 0; {name} < {count}; {name}++)"


def _table(declared: str, values: Iterable[str]) -> str:
    rows = textwrap.fill(
        ", ".join(values),
        100,
        initial_indent="    ",
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    return f"static const {declared}[] = {{\n{rows}\n}};"


def _literal(value: float | np.float32) -> str:
    if np.isfinite(value):
        return f"{value!s}f"
    return "NAN" if np.isnan(value) else "-" * bool(value < 0) + "INFINITY"


def _quoted(name: str) -> str:
    """Whatever could end the string, or form a trigraph or a comment, is written in octal."""
    escaped = re.sub(
        rb"[^\w .,:()[\]%+-]", lambda x: b"\\%03o" % x[0][0], name.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'
