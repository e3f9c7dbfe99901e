"""The last lines of `train`."""

from pathlib import Path

from simple_rl.process.errors import UsageError
from simple_rl.report import verdict
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest


def findings(run: Path) -> list[verdict.Finding]:
    directory = RunDirectory(run)
    if not Manifest.read(directory).log:
        return verdict.verdict(verdict.Evidence.read(directory))
    from simple_rl.report import plant_verdict

    try:
        return plant_verdict.verdict(plant_verdict.Case.read(run))
    except UsageError as error:
        return [verdict.Finding("unknown", f"Nothing has been checked: {error}.")]
