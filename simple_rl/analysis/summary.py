"""A run's verdict: in one word, and as the last lines of `train`."""

from pathlib import Path

from simple_rl.analysis import plant_verdict, validation, verdict
from simple_rl.analysis.trained_model import TrainedModel
from simple_rl.analysis.verdict import Evidence, Finding
from simple_rl.core.errors import UsageError
from simple_rl.policies.saved import Verdict
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices


def outcome(run: Path) -> Verdict | None:
    """How the policy compares with the logged controller, or else with random actions.

    None while there is no policy to judge, or no evaluation. Only a log's run loads its model.
    """
    directory = RunDirectory.existing(run)
    if Manifest.read(directory).log:
        return findings(run)[0].outcome
    return verdict.against_random(Evidence.read(directory)).outcome


@devices.set_up_jax()
def findings(run: Path) -> list[Finding]:
    directory = RunDirectory.existing(run)
    if Manifest.read(directory).log:
        try:
            return plant_verdict.verdict(plant_verdict.Case.read(run))
        except UsageError as error:
            return [Finding("unknown", f"Nothing has been checked: {error}.")]
    try:
        errors = validation.error_by_horizon(TrainedModel(run))
    except UsageError:
        errors = {}
    return verdict.verdict(Evidence.read(directory), errors)
