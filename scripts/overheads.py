"""What safety costs: checkpoints, resuming and long runs; and what micro-batches save.

python -m scripts.overheads

Use an idle machine. Each measurement is a process of its own, with a warm compile cache.
"""

import json
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from simple_rl.storage.restarter import Restarter

EPOCHS, STARTS = 2, 7


def pendulum(run: Path, epochs: int, **options: Any) -> None:
    import simple_rl

    bindings = [f"SimPLe.n_epochs={epochs}", "Eval.episodes=0"]
    simple_rl.train("pendulum", run, 0, bindings, **options)


def whole_run(run: Path, epochs: int) -> dict[str, float]:
    began, saving = time.monotonic(), []
    from simple_rl.run.run_files import RunFiles

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*arguments: Any, **options: Any) -> None:
            before = time.monotonic()
            function(*arguments, **options)
            saving.append(time.monotonic() - before)

        return wrapper

    RunFiles.save, RunFiles.export, Restarter._write = map(
        timed, [RunFiles.save, RunFiles.export, Restarter._write]
    )
    pendulum(run, epochs)
    seconds = time.monotonic() - began
    logs = ("episodes", "metrics.jsonl", "tb")
    sizes = {path: path.stat().st_size / 1000 for path in run.rglob("*") if path.is_file()}
    in_logs = sum(size for path, size in sizes.items() if path.relative_to(run).parts[0] in logs)
    return {
        "seconds": seconds,
        "% of them saving": 100 * sum(saving) / seconds,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
        "checkpoints": len(list(run.glob("checkpoints/step-*"))),
        "kB of episodes and metrics": in_logs,
        "kB of all else": sum(sizes.values()) - in_logs,
    }


def first_epochs(run: Path, epochs: int, count: int) -> None:
    pendulum(run, epochs, callback=lambda epoch, _: epoch + 1 == count)


def first_gradient_step(run: Path) -> float:
    """The seconds until then. The run is cut there, which leaves it in the model's training."""
    began, reached = time.monotonic(), []
    from simple_rl.trainer.slices import Slices

    def cut(*arguments: Any, original: Any = Slices.run) -> None:
        next(original(*arguments))
        reached.append(time.monotonic() - began)
        raise InterruptedError

    Slices.run = cut
    with suppress(InterruptedError):
        pendulum(run, EPOCHS)
    return reached[0]


def starts(folder: Path) -> dict[str, float]:
    """Median seconds. The kinds take turns, so that the machine's moods fall on all alike."""
    apart(first_epochs, folder / "stopped", EPOCHS, 1)
    seconds = []
    for number in range(STARTS):
        resumed = shutil.copytree(folder / "stopped", folder / f"resumed-{number}")
        runs = folder / f"fresh-{number}", resumed, resumed
        seconds.append([apart(first_gradient_step, run) for run in runs])
    kinds = "fresh", "resumed between epochs", "resumed in training"
    return dict(zip(kinds, map(median, zip(*seconds, strict=True)), strict=True))


def working_memory(micro_batches: int, rematerialize: bool) -> dict[str, float]:
    """What XLA sets aside for one step of a serialized model, at a batch of 256."""
    import jax
    import numpy as np
    from gymnasium import spaces

    from simple_rl.data.replay import Replay
    from simple_rl.data.split import HeldOut
    from simple_rl.models.serialized import Serialized
    from simple_rl.nets.transformer import Transformer
    from simple_rl.spaces.codec import Codecs
    from simple_rl.trainer import devices, tasks, update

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


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Sampler(1) as pool:
        return pool.apply(function, arguments)


def show(name: str, result: dict[str, float]) -> None:
    print(f"{name}: {json.dumps({key: round(x, 2) for key, x in result.items()})}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for epochs in (EPOCHS, 10 * EPOCHS):
            apart(first_epochs, folder / f"warming-{epochs}", epochs, 2)
            show(f"{epochs} epochs", apart(whole_run, folder / str(epochs), epochs))
        show("seconds to the first gradient step", starts(folder))
    for options in [(1, False), (1, True), (8, False), (8, True)]:
        show("{} micro-batches, rematerialize {}".format(*options), apart(working_memory, *options))
