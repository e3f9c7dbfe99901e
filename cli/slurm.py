"""A sweep as one Slurm job array, made from `scripts/train.sbatch`."""

import hashlib
import itertools
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from simple_rl.core.errors import Error, UsageError
from simple_rl.storage import archive, files

from .sweeping import Job

TEMPLATE = Path(__file__).with_name("train.sbatch")


class Array:
    """The sweep keeps its job name, and a queued run its task number, so the queue shows what is
    in it. Other runs take the lowest free numbers, since Slurm refuses high ones.
    """

    def __init__(self, directory: Path, runs: Sequence[Job]) -> None:
        self._directory = directory.resolve()
        self._record = directory / ".tasks.json"
        self._name = f"simple-rl-{hashlib.sha256(bytes(self._directory)).hexdigest()[:8]}"
        known = archive.read_json(self._record)[0]["runs"] if self._record.exists() else []
        queued = self._queued() if known and shutil.which("squeue") else set()
        names = {n: name for n, name in enumerate(known) if str(n) in queued}
        free = (n for n in itertools.count() if str(n) not in queued)
        left = (run for run in runs if run.directory.name not in names.values())
        self.tasks = dict(zip(free, left, strict=False))
        names |= {task: run.directory.name for task, run in self.tasks.items()}
        self._runs = [names.get(n) for n in range(max(names, default=-1) + 1)]

    def script(self, options: Sequence[str], jobs: int | None) -> str:
        tasks = ",".join(map(str, sorted(self.tasks))) + (f"%{jobs}" if jobs else "")
        log = str(self._directory / ".logs").replace("%", "%%") + "/task-%A-%a.log"
        wanted = [f"--job-name={self._name}", f"--array={tasks}", f"--output={log}", *options]
        text = TEMPLATE.read_text(encoding="utf-8")
        return "".join(
            [
                text[: text.index("#\n")],
                *(f"#SBATCH {_quoted(option)}\n" for option in wanted),
                'set -u\n\ncase "$SLURM_ARRAY_TASK_ID" in\n',
                *(
                    f"{n}) command=({shlex.join(run.command)}) ;;\n"
                    for n, run in self.tasks.items()
                ),
                "esac\n",
                text[text.index("# --- how to run it") :],
            ]
        )

    def submit(self, script: str) -> str:
        if not shutil.which("sbatch"):
            raise UsageError("sbatch is not on the PATH; leave out --slurm to run on this machine")
        (self._directory / ".logs").mkdir(parents=True, exist_ok=True)
        files.write_atomically(self._record, archive.json_bytes({"runs": self._runs}))
        # The name again, as an option here wins over any other, and `_queued` goes by it.
        return _call(["sbatch", f"--job-name={self._name}"], script).strip()

    def _queued(self) -> set[str]:
        listing = ["squeue", "--noheader", "--array", f"--name={self._name}", "--format=%K"]
        return set(_call(listing).split())


def _quoted(option: str) -> str:
    """For a directive, which sbatch splits at spaces, and expands nothing in."""
    if "\n" in option or not option.startswith("-"):
        raise UsageError(f"{option!r} is no sbatch option; write it as in --sbatch=--mem=8G")
    name, equals, value = option.partition("=")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return option if shlex.quote(value) == value or not equals else f'{name}="{escaped}"'


def _call(command: list[str], text: str = "") -> str:
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        said = (result.stdout + result.stderr).strip()
        raise Error(f"{command[0]} ended with exit code {result.returncode}: {said}")
    return result.stdout
