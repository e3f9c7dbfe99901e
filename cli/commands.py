"""Each command parses, calls one function, and prints. Imports wait, to keep `--help` quick."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import click

from simple_rl.core.errors import Error

Command = TypeVar("Command", bound=Callable[..., None])
PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
CONTROLLER = "file.py:name, module:name, a policy file or a run"

config_option = click.option(
    "--config",
    multiple=True,
    metavar="NAME_OR_FILE",
    help="A preset or a gin file. Repeatable; later ones win.",
)
set_option = click.option(
    "--set",
    "bindings",
    multiple=True,
    metavar="'Name.param=value'",
    help="A gin binding. Repeatable; wins over every file.",
)
seed_option = click.option("--seed", type=click.IntRange(min=0), help="Default: 0.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def env_option(required: bool = False) -> Callable[[Command], Command]:
    help = "A Gymnasium id, module:Id, or file.py:factory."
    return click.option("--env", metavar="ID", required=required, help=help)


def log_option(required: bool = False) -> Callable[[Command], Command]:
    help = "A plant's log: CSV and its relatives, a workbook, or Parquet. Repeatable."
    return click.option("--log", type=PATH, multiple=True, required=required, help=help)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="simple-rl-jax")
def program() -> None:
    """Model-based reinforcement learning that survives preemption.

    Exit codes: 0 finished, 1 failed, 2 wrong usage or config, 75 stopped by a signal and saved,
    78 failed on one of several hosts.
    """


@program.command()
@config_option
@set_option
@env_option()
@log_option()
@click.option("--baseline", metavar="CONTROLLER", help=f"To start from and to beat: {CONTROLLER}.")
@seed_option
@click.option("--steps", type=COUNT, help="The budget of real steps. A larger one extends the run.")
@click.option("--output-dir", type=PATH, help="Default: runs/<preset or env>-<seed>.")
@click.option("--ray", metavar="ADDRESS", help="Run the envs on the Ray cluster at HOST:PORT.")
@click.option("--coordinator", metavar="HOST:PORT", help="Where process 0 of several listens.")
@click.option("--processes", type=COUNT, help="How many make the run. Default: srun's tasks, or 1.")
@click.option("--process", type=click.IntRange(min=0), help="The number of this one, from 0.")
@click.option("--accept-changes", is_flag=True, help="Resume under changed settings.")
def train(**options: Any) -> None:
    """Train a policy. The same command again resumes."""
    from simple_rl import api
    from simple_rl.trainer import hosts

    if options["processes"] != 1:
        options |= {name: x for name, x in hosts.under_slurm().items() if options[name] is None}
    findings: list[str] = []
    with _chatter_aside():
        status = api.train(**options, on_finding=findings.append)
    if status:
        click.echo("\n".join([_describe(status), *findings]))


@program.command()
@env_option(required=True)
@click.option("--steps", type=COUNT, required=True, help="How many real steps to record.")
@click.option("--output-dir", type=PATH, required=True, help="Where to keep them.")
@click.option("--policy", metavar="CONTROLLER", help=f"{CONTROLLER}. Default: random actions.")
@seed_option
@set_option
def collect(**options: Any) -> None:
    """Record episodes without training. The same command again resumes."""
    from simple_rl import api

    with _chatter_aside():
        status = api.collect(**options)
    click.echo(_describe(status))


@program.command()
@click.argument("runs", nargs=-1, required=True, type=PATH)
@json_option
def status(runs: tuple[Path, ...], as_json: bool) -> None:
    """Show where each run stands. Safe beside a live run."""
    from simple_rl.storage.directory import RunDirectory
    from simple_rl.storage.status import status as read_status

    exit_code = 0
    for run in runs:
        try:
            found = read_status(RunDirectory.existing(run))
            click.echo(json.dumps(found) if as_json else _describe(found))
        except Error as error:
            click.echo(f"simple-rl: {error}", err=True)
            exit_code = error.exit_code
    sys.exit(exit_code)


@program.command()
@click.argument("run_or_policy", type=PATH)
@click.option("--episodes", type=COUNT, default=10, show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--max-steps", type=COUNT, help="The cap on an episode. Default: Eval.max_steps.")
@click.option("--video", type=PATH, help="Record the first episode as a .gif or .webp file.")
@env_option()
@click.option("--set", "bindings", multiple=True, metavar="'Env.kwargs={...}'", help="Of the env.")
@json_option
def evaluate(run_or_policy: Path, video: Path | None, as_json: bool, **options: Any) -> None:
    """Score a policy in the real env."""
    from simple_rl.analysis import scoring
    from simple_rl.report.animation import filming

    with _chatter_aside(), filming(video) as on_frame:
        result = scoring.evaluate(run_or_policy, on_frame=on_frame, **options)
    summary = "return {mean_return:.2f} ± {std_return:.2f} over {episodes} episodes"
    summary += ", success rate {success_rate:.0%}" * ("success_rate" in result)
    click.echo(json.dumps(result) if as_json else summary.format(**result, **options))


@program.command()
@click.argument("run", type=PATH)
@click.option("--output", type=PATH, required=True, help="A .png file; for images also .gif.")
@click.option("--episodes", type=click.IntRange(1, 10), default=3, show_default=True)
@click.option("--steps", type=COUNT, default=50, show_default=True, help="Of each episode.")
@click.option("--skip", type=click.IntRange(0, 10**9), default=0, help="Steps to leave out first.")
def dream(**options: Any) -> None:
    """Plot recorded episodes beside the model, on the same actions."""
    from simple_rl.report.dream import write_dream

    write_dream(**options)
    click.echo(options["output"])


@program.command()
@config_option
@set_option
@log_option()
@click.option("--output", type=PATH, help="A .csv or a .png file, of the steps that training sees.")
def read(config: Any, bindings: Any, log: Any, output: Path | None) -> None:
    """Show what is understood of a log, and train nothing."""
    from simple_rl.report import log_output
    from simple_rl.run.request import log_settings

    click.echo("\n".join(log_output.show(log_settings(config, bindings, log), output)))


@program.command()
@click.argument("run", type=PATH)
@log_option(required=True)
@click.option("--warm-up", type=COUNT, default=20, show_default=True, help="Rows to read whole.")
@click.option("--output", type=PATH, help="A .csv or a .png file.")
@click.option(
    "--set", "bindings", multiple=True, metavar="'Log.decimal=...'", help="How to read it."
)
@json_option
def simulate(as_json: bool, **options: Any) -> None:
    """Run a log's model free on the actions of a log."""
    from simple_rl.report import simulation

    scores = simulation.simulate(**options)
    if as_json:
        click.echo(json.dumps(scores))
        return
    for name, rows in scores["rows"].items():
        error, share = scores["rmse"][name], scores["coverage"][name]
        found = (
            rows and f"error {error:.4g} over {rows} rows, {share:.0%} of them inside the 90% band"
        )
        click.echo(f"{name}: {found or 'no readings to compare with'}")


@program.command()
@click.argument("run_or_policy", type=PATH)
@click.option("--output", type=PATH, required=True, help="An .onnx file, or a .c file with its .h.")
@click.option("--name", default="policy", show_default=True, help="The prefix of the C names.")
@click.option("--batch", type=int, help="A fixed batch size, for ONNX runtimes that need one.")
@click.option("--force", is_flag=True, help="Even if its verdict is worse or unsupported.")
def export(**options: Any) -> None:
    """Write a policy in a form that runs without this package."""
    from simple_rl import api

    for path in api.export(**options):
        click.echo(path)


@program.command()
@click.argument("runs", nargs=-1, required=True, type=PATH)
@click.option("--output", type=PATH, required=True, help="An .html file.")
def report(runs: tuple[Path, ...], output: Path) -> None:
    """Write one self-contained HTML page about one run or many."""
    from simple_rl.report.page import write_report

    write_report(runs, output)
    click.echo(output)


@program.command()
@config_option
@set_option
@env_option()
@click.option("--grid", multiple=True, metavar="'Name.param=[a, b]'", help="An axis. Repeatable.")
@click.option("--seeds", default="0", show_default=True, help="Such as 0,1,2 or 0-4.")
@click.option("--output-dir", type=PATH, required=True, help="The folder for the runs.")
@click.option("--jobs", type=COUNT, help="Runs at a time. Default: 1 here, no limit on Slurm.")
@click.option("--slurm", is_flag=True, help="Submit a job array, and return.")
@click.option("--partition", help="For sbatch.")
@click.option("--time", help="For sbatch.")
@click.option("--gpus", help="For sbatch: of each run.")
@click.option("--nodes", type=COUNT, help="For sbatch: the hosts of each run.")
@click.option("--sbatch", multiple=True, metavar="OPTION", help="Any other, as --sbatch=--mem=8G.")
@click.option("--dry-run", is_flag=True, help="Print the script or the commands; start nothing.")
def sweep(output_dir: Path, jobs: int | None, slurm: bool, dry_run: bool, **given: Any) -> None:
    """Train a grid of seeds and bindings. Run again, it starts only what is left."""
    from simple_rl.core.machine import refuse_on_windows
    from simple_rl.storage.directory import RunDirectory

    from . import sweeping
    from .slurm import Array

    refuse_on_windows("a sweep")
    names = "partition", "time", "gpus", "nodes"
    options = [f"--{name}={given[name]}" for name in names if given[name]]
    options += given["sbatch"]
    if options and not slurm:
        raise click.UsageError(f"{options[0]} is for sbatch; add --slurm")
    asked = (given[name] for name in ("config", "bindings", "env", "grid", "seeds"))
    runs = sweeping.plan(output_dir, *asked)
    idle = [run for run in runs if not run.finished and not RunDirectory(run.directory).live]
    array = Array(output_dir, idle)
    left = list(array.tasks.values())
    click.echo(f"{len(left)} of {len(runs)} runs are neither finished nor under way", err=True)
    if left and slurm:
        script = array.script(options, jobs)
        click.echo(script if dry_run else array.submit(script))
    elif dry_run:
        click.echo("".join(f"{shlex.join(run.command)}\n" for run in left), nl=False)
    else:
        sweeping.run_here(left, jobs or 1)


@program.command()
@click.argument("name", required=False)
def configs(name: str | None) -> None:
    """List the presets, or print a preset or file with every value resolved."""
    from simple_rl.config import parsing

    if name is None:
        for preset, path in parsing.presets().items():
            summary = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
            click.echo(f"{preset:<21}{summary}")
    else:
        from simple_rl.run.settings import resolve

        click.echo(resolve(parsing.read([name])).text, nl=False)


@contextmanager
def _chatter_aside() -> Iterator[None]:
    """Standard output is for results, whatever an env may print."""
    with redirect_stdout(sys.stderr):
        yield


def _describe(status: dict[str, Any]) -> str:
    line = "{run}: {state}, epoch {epoch}/{n_epochs}, {real_steps} real steps".format(**status)
    if more := status["eval_steps"] + status["repeated_steps"]:
        line += f" of training and {more} more"
    score = status["eval_return"]
    return line if score is None else f"{line}, evaluation return {score:.2f}"
