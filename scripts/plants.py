"""Fits the preset `log` to the first part of each log, and runs it free on the rest.

python -m scripts.plants FILE...

Each file is known by its name. docs/benchmarks.md says where they come from. Time it on an idle
machine.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import polars as pl

import simple_rl
from simple_rl.data.replay import filled
from simple_rl.models import arx
from simple_rl.report.simulation import simulate

WARM_UP = 20


class Plant(NamedTuple):
    fit: pl.DataFrame
    test: pl.DataFrame
    actions: list[str]
    measured: list[str]
    given: tuple[str, ...] = ()
    time: str | None = None


def tanks(path: Path) -> Plant:
    table = pl.read_csv(path)
    fit, test = (table.select(u=f"u{part}", y=f"y{part}") for part in ("Est", "Val"))
    return Plant(fit, test, ["u"], ["y"])


def tclab(path: Path) -> Plant:
    table = pl.read_csv(path).rename(str.strip)
    clock, *names = table.columns
    return Plant(*_split(table, 0.8), names[:2], names[2:4], time=clock)


def heater(path: Path) -> Plant:
    table = pl.read_csv(path, null_values="Bad", infer_schema_length=None)
    return Plant(*_split(table, 0.8), ["TIC101.OP"], ["TIC101.PV"], ("FI102.PV",), "Timestamp")


def evaporator(path: Path) -> Plant:
    table = pl.DataFrame(np.loadtxt(path), ["u1", "u2", "u3", "y1", "y2", "y3"])
    return Plant(*_split(table, 0.8), table.columns[:3], table.columns[3:])


def furnace(path: Path) -> Plant:
    names = ["u1", "u2", "u3", *(f"T{n + 1}" for n in range(6))]
    return Plant(*_split(pl.DataFrame(np.loadtxt(path)[:, 1:], names), 0.8), names[:3], names[3:])


def building(path: Path) -> Plant:
    table = pl.read_csv(path, columns=["Ph", "Ti", "Ta", "Th"], infer_schema_length=None)
    return Plant(*_split(table, 0.8), ["Ph"], ["Ti", "Th"], ("Ta",))


READERS = {
    "cascaded_tanks": tanks,
    "tclab": tclab,
    "historian": heater,
    "evaporator": evaporator,
    "glassfurnace": furnace,
    "building": building,
}


def _split(table: pl.DataFrame, share: float) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The test's warm-up is the end of the part that is fitted."""
    rows = int(share * len(table))
    return table[:rows], table[rows - WARM_UP :]


def best_linear(plant: Plant) -> list[float]:
    """Of all orders, the least error on the test itself, which flatters it."""

    def arrays(table: pl.DataFrame) -> list[np.ndarray]:
        return [
            table[each].cast(pl.Float64).to_numpy()
            for each in (plant.measured, [*plant.actions, *plant.given])
        ]

    def windows(values: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(values[:-1], WARM_UP, axis=0).swapaxes(1, 2)

    fit = arrays(plant.fit)
    (middle, scale), (centre, size) = ((np.nanmean(x, 0), np.nanstd(x, 0)) for x in fit)
    outputs, inputs = (fit[0] - middle) / scale, (fit[1] - centre) / size
    truth, drive = arrays(plant.test)
    past = np.apply_along_axis(filled, 0, (truth[:WARM_UP] - middle) / scale)
    steps = arx.Regressors(windows(outputs), windows(inputs), outputs[WARM_UP:, None])
    test = arx.Regressors(
        past[None], ((drive[:-1] - centre) / size)[None], ((truth[WARM_UP:] - middle) / scale)[None]
    )
    models = (arx.ARX.fitted(steps, order) for order in arx.orders(steps))
    return (np.min([arx.rms(model.errors(test)) for model in models], axis=0) * scale).tolist()


def fitted(plant: Plant, folder: Path, seed: int, bindings: tuple[str, ...]) -> tuple[Path, float]:
    """The run, and the seconds that the whole command took."""
    plant.fit.write_csv(folder / "fit.csv")
    columns = [f"Log.{x}={getattr(plant, x)!r}" for x in ("actions", "measured", "given", "time")]
    command = [sys.executable, "-m", "simple_rl_cli", "train", f"--log={folder / 'fit.csv'}"]
    command += [f"--seed={seed}", f"--output-dir={folder / str(seed)}"]
    began = time.monotonic()
    subprocess.run(
        [*command, *(f"--set={x}" for x in [*columns, *bindings])], check=True, stdout=sys.stderr
    )
    return folder / str(seed), time.monotonic() - began


def speed_ratio(run: Path, plant: Plant, candidates: int = 1000, steps: int = 50) -> float:
    """`predict`, beside stepping `load_world` through the same actions, both once compiled."""
    model, world = simple_rl.load_model(run), simple_rl.load_world(run)
    past, generator = plant.test[:WARM_UP], np.random.default_rng(0)
    plans = {
        x: generator.choice(plant.fit[x].drop_nulls(), (candidates, steps)).astype("f")
        for x in plant.actions
    }
    seen = {name: past[name].to_numpy() for name in [*plant.measured, *plant.given]}

    def predicted() -> None:
        np.asarray(model.predict(seen, {x: past[x][:-1].to_numpy() for x in plans}, plans).reward)

    def stepped(count: int = candidates) -> None:
        for candidate in range(count):
            world.reset()
            for step in range(steps):
                world.step({name: plan[candidate, step] for name, plan in plans.items()})

    predicted(), stepped(1)
    seconds = []
    for work in (predicted, predicted, predicted, stepped):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return seconds[-1] / float(np.median(seconds[:-1]))


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--seed", "seeds", type=int, multiple=True, default=range(3), help="Tune from 100 up."
)
@click.option("--set", "bindings", multiple=True)
@click.option("--speed", is_flag=True, help="Also time `predict`.")
def main(
    paths: tuple[Path, ...], seeds: tuple[int, ...], bindings: tuple[str, ...], speed: bool
) -> None:
    print(
        "| log | reading | error | best linear | in the band | seconds |\n|---|---|---|---|---|---|"
    )
    for path in paths:
        plant = READERS[path.stem](path)
        with tempfile.TemporaryDirectory() as name:
            plant.test.write_csv(test := Path(name, "test.csv"))
            runs, seconds = zip(
                *(fitted(plant, Path(name), x, bindings) for x in seeds), strict=True
            )
            scores = [simulate(run, [test], WARM_UP) for run in runs]
            for reading, baseline in zip(plant.measured, best_linear(plant), strict=True):
                errors = ", ".join(f"{each['rmse'][reading]:.3f}" for each in scores)
                shares = ", ".join(f"{each['coverage'][reading]:.0%}" for each in scores)
                cells = (
                    path.stem,
                    reading,
                    errors,
                    f"{baseline:.3f}",
                    shares,
                    f"{np.median(seconds):.0f}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)
            if speed:
                print(
                    f"predict is {speed_ratio(runs[0], plant):.0f} times as fast", file=sys.stderr
                )


if __name__ == "__main__":
    main()
