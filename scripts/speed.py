"""How fast the presets train and dream, beside what this machine does in plain matrix products.

python -m scripts.speed

Use an idle machine. Only products and convolutions count as work, and compiling is left out.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

import simple_rl
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.run.imagination import Imagination
from simple_rl.run.state import first_state, model_loop
from simple_rl.trainer import devices
from simple_rl.trainer.slices import Clock
from simple_rl.trainer.update import train_step

CASES = {
    "pendulum": None,
    "minatar": "MinAtar/Breakout-v1",
    "atari_cpu": "ALE/Pong-v5",
}
BRIEF = [
    *("SimPLe.n_epochs=1", "SimPLe.real_steps_per_epoch=1000", "Eval.episodes=0"),
    *("world_model/Trainer.first_steps=10", "Dreams.iterations=0"),
]


def operations(jaxpr: core.Jaxpr) -> float:
    """Multiplications and additions."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        shapes = [getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)]
        if name == "dot_general":
            summed = [shapes[0][axis] for axis in options["dimension_numbers"][0][0]]
            total += 2 * math.prod(summed) * math.prod(shapes[-1])
        elif name == "conv_general_dilated":
            outputs = shapes[1][options["dimension_numbers"].rhs_spec[0]]
            total += 2 * math.prod(shapes[1]) / outputs * math.prod(shapes[-1])
        else:
            inner = sum(map(operations, core.jaxprs_in_params(options)))
            total += inner * options.get("length", 1)
    return total


def rates(function: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Calls a second, and operations a second."""
    traced = jax.make_jaxpr(function)(*arguments).jaxpr
    work = operations(dce_jaxpr(traced, [True] * len(traced.outvars))[0])
    compiled, arguments, seconds = jax.jit(function), jax.device_put(arguments), []
    while len(seconds) < 6 or sum(seconds[1:]) < 2:
        began = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        seconds.append(time.perf_counter() - began)
    rate = 1 / float(np.median(seconds[1:]))
    return rate, rate * work


def measured(world: TrainedModel) -> Iterator[tuple[str, float, float]]:
    """For each kind of work: its name, steps a second, and operations a second."""
    settings, key = world.settings, devices.key_at(0)
    state, task = first_state(settings, world.codecs), model_loop(settings).tasks[0]

    def train_model(weights: Any, buffer: Any) -> Any:
        def step(carry: Any, number: Any) -> Any:
            return train_step(task, *carry, buffer, devices.key_at(0, number), number)[:2], None

        return jax.lax.scan(step, (weights, task.start(weights)), np.arange(20))[0]

    def dream(learned: Any, agent: Any) -> Any:
        imagination = Imagination(settings.dreams, settings.learner.sampling, settings.offline)
        return imagination.experience(learned, np.int32(0)).rollout(agent.policy, key)

    def train_policy(learned: Any, agent: Any) -> Any:
        return settings.learner.update(agent, dream(learned, agent), Clock(key, np.int32(0), 1.0))

    dreamed = settings.dreams.count * settings.dreams.horizon
    for name, function, arguments, steps in [
        ("training the model", train_model, (world.simulator.model, world.data.buffer), 20),
        ("dreaming", dream, (world.simulator, state.agent), dreamed),
        (
            "training the policy, with its dreams",
            train_policy,
            (world.simulator, state.agent),
            dreamed,
        ),
    ]:
        calls, work = rates(function, *arguments)
        yield name, calls * steps, work


@devices.set_up_jax()
def main() -> None:
    square = np.ones((2048, 2048), np.float32)
    peak = rates(jax.numpy.matmul, square, square)[1]
    print(f"Products of 2,048 by 2,048 run at {peak / 1e9:.0f} GFLOP/s.\n")
    print("| preset | work | steps a second | share of that rate |\n|---|---|---|---|")
    for preset, env in CASES.items():
        with tempfile.TemporaryDirectory() as run:
            simple_rl.train(preset, run, 0, BRIEF, env)
            for name, steps, work in measured(TrainedModel(run)):
                print(f"| `{preset}` | {name} | {steps:,.0f} | {work / peak:.0%} |", flush=True)


if __name__ == "__main__":
    main()
