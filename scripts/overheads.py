"""What safety costs: checkpoints, resuming and long runs; and what micro-batches save.

python -m scripts.overheads

Use an idle machine. Each measurement is a process of its own, with a warm compile cache.
"""

import json
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

EPOCHS = 2


def train(run: Path, epochs: int, stop_after: int | None = None) -> dict[str, float]:
    began = time.monotonic()
    import simple_rl
    from simple_rl.pipeline.journal import Journal
    from simple_rl.run.restarter import Record
    from simple_rl.training.slices import Slices

    seconds: dict[str, float] = Counter()

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*arguments: Any, **options: Any) -> None:
            before = time.monotonic()
            function(*arguments, **options)
            seconds["saving"] += time.monotonic() - before

        return wrapper

    def watched(*arguments: Any, original: Any = Slices.run) -> Any:
        for result in original(*arguments):
            seconds.setdefault("to the first gradient step", time.monotonic() - began)
            yield result

    Journal.save, Journal.export, Record.write = map(
        timed, [Journal.save, Journal.export, Record.write]
    )
    Slices.run = watched
    bindings = [f"SimPLe.n_epochs={epochs}", "Eval.episodes=0"]
    simple_rl.train("pendulum", run, 0, bindings, callback=lambda epoch, _: epoch + 1 == stop_after)
    logs = ("episodes", "metrics.jsonl", "tb")
    sizes = {path: path.stat().st_size / 1000 for path in run.rglob("*") if path.is_file()}
    in_logs = sum(size for path, size in sizes.items() if path.relative_to(run).parts[0] in logs)
    return {
        "seconds": time.monotonic() - began,
        **seconds,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
        "checkpoints": len(list(run.glob("checkpoints/step-*"))),
        "kB of episodes and metrics": in_logs,
        "kB of all else": sum(sizes.values()) - in_logs,
    }


def working_memory(micro_batches: int, rematerialize: bool) -> dict[str, float]:
    """What XLA sets aside for one step of a serialized model, at a batch of 256."""
    import jax
    import numpy as np
    from gymnasium import spaces

    from simple_rl.data.replay import HeldOut, Replay
    from simple_rl.envs.codec import Codecs
    from simple_rl.networks.transformer import Transformer
    from simple_rl.training import devices, tasks, update
    from simple_rl.world.serialized import Serialized

    devices.set_up_jax()
    codecs = Codecs.of(spaces.Box(-1, 1, (4,)), spaces.Discrete(2))
    settings = Serialized(Transformer(history=8, width=64, depth=4))
    model = settings.create(codecs.layouts, np.random.default_rng(0))
    task = tasks.Task(
        lambda model, batch, keys: model.loss(batch, keys),
        lambda buffer, key, _: buffer.table.batch(buffer.training.draw(key, 256), settings.history),
        tasks.Optimizer(micro_batches=micro_batches, rematerialize=rematerialize),
    )
    step = jax.jit(
        lambda model, buffer: update.train_step(
            task, model, task.start(model), buffer, devices.key_at(0), 0
        )
    )
    compiled = step.lower(model, Replay(codecs, 100, HeldOut()).buffer()).compile()
    return {"MB": compiled.memory_analysis().temp_size_in_bytes / 1e6}


def show(name: str, function: Callable[..., dict[str, float]], *arguments: Any) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply(function, arguments)
    print(f"{name}: {json.dumps({key: round(x, 2) for key, x in result.items()})}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for epochs in (EPOCHS, 10 * EPOCHS):
            show("to fill the compile cache", train, folder / f"half-{epochs}", epochs, 1)
            show(f"{epochs} epochs", train, folder / str(epochs), epochs)
        show("resumed after one epoch", train, folder / f"half-{EPOCHS}", EPOCHS)
    for options in [(1, False), (1, True), (8, False), (8, True)]:
        show("{} micro-batches, rematerialize {}".format(*options), working_memory, *options)
