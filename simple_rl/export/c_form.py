"""A description as C99 that needs only math.h, and its header."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simple_rl.export.description import Description
from simple_rl.export.program import Node, Program

SIGNATURE = "int policy_act(float *state, const float *observation, float *action)"
MOST_RUNS = 8  # Of a copy. One that is less regular reads a table of indices.
FORMULAS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "lt": "{} < {} ? 1.0f : 0.0f",
    "le": "{} <= {} ? 1.0f : 0.0f",
    "eq": "{} == {} ? 1.0f : 0.0f",
    "where": "{} > 0.5f ? {} : {}",
    "abs": "fabsf({})",
    "round": "rintf({})",
    **{name: f"{name}f({{}})" for name in ("exp", "log", "sqrt", "tanh", "floor")},
}
HEADER = """\
/* A policy, written by simple-rl. Call policy_act once in each step.
 *
 * A state of zeros starts an episode. To say where the actuators stand at the start, set state[0]
 * to 2, and put their positions after it.
 *
 * It returns 0, or 1 for an observation that it refuses: one that is not finite, or that holds no
 * class where one belongs. It then leaves the state as it was, and repeats its last action.
 *
 * Do not compile it with -ffast-math, which removes those checks.
 */
#ifndef POLICY_H
#define POLICY_H

#define POLICY_OBSERVATIONS {0}
#define POLICY_ACTIONS {1}
#define POLICY_STATE {2}
#define POLICY_STACK_BYTES {stack}

/* The entries in order, as UTF-8. */
#define POLICY_OBSERVATION_NAMES {{ \\
{observations}}}
#define POLICY_ACTION_NAMES {{ \\
{actions}}}

#ifdef __cplusplus
extern "C"
#endif
{signature};

#endif
"""


def content(description: Description) -> tuple[str, str]:
    """The source, and the header."""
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
    for name, number in (("action", action), ("state", state)):
        lines.append(f"{_loop('i', program.nodes[number].size)} {name}[i] = {at(number, 'i')};")
    body = [f"float v[{room}];", *lines, f"return {at(refused, '0')} > 0.5f;"]
    source = [
        "/* A policy, written by simple-rl. Its header says how to call it. */\n#include <math.h>",
        f"{SIGNATURE};",
        *tables,
        "\n".join([SIGNATURE, "{", *(f"    {line}" for line in body), "}\n"]),
    ]
    observations, actions = (
        "".join(f"    {_quoted(name)}, \\\n" for name in names) for names in description[1:3]
    )
    texts = {"observations": observations, "actions": actions, "signature": SIGNATURE}
    return "\n\n".join(source), HEADER.format(*description.sizes, stack=4 * room, **texts)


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
    entry, best = (at(first, f"i * {width} + {index}") for index in ("j", "best"))
    if node.operation == "sum":
        steps = [f"{result} = 0.0f;", f"{_loop('j', width)} {result} += {entry};"]
    else:
        found = best if node.operation == "largest" else "(float)best"
        search = f"{_loop('j', width)} best = {entry} > {best} ? j : best;" if width > 1 else ""
        steps = ["long best = 0;", search, f"{result} = {found};", "(void)best;"]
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
    return f"for (long {name} = 0; {name} < {count}; {name}++)"


def _table(declared: str, values: Iterable[str]) -> str:
    rows = textwrap.fill(
        ", ".join(values),
        100,
        initial_indent="    ",
        subsequent_indent="    ",
        break_on_hyphens=False,
    )
    return f"static const {declared}[] = {{\n{rows}\n}};"


def _literal(value: np.float32) -> str:
    if np.isfinite(value):
        return f"{value!s}f"
    return "NAN" if np.isnan(value) else "-" * bool(value < 0) + "INFINITY"


def _quoted(name: str) -> str:
    """Whatever could end the string, form a trigraph or open a comment is written in octal."""
    escaped = re.sub(
        rb"[^\w .,:()[\]%+-]", lambda x: b"\\%03o" % x[0][0], name.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'
