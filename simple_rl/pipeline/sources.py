"""Where a run's spaces and first episodes come from: an env, a plant's log, or another run."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from simple_rl.data.episodes import Bundle
from simple_rl.envs.spaces import Spaces
from simple_rl.logs import excitation, steps
from simple_rl.pipeline.settings import SimPLe
from simple_rl.pipeline.state import stored_codecs
from simple_rl.process.errors import UsageError
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest

log = logging.getLogger(__name__)


class Source(NamedTuple):
    spaces: Spaces
    bundles: tuple[Bundle, ...] = ()  # Of a log that the run does not hold yet.
    log: dict[str, Any] | None = None  # As `Manifest.log`.


def without_env(settings: SimPLe, directory: RunDirectory, has_episodes: bool) -> Source:
    if settings.log.files and not has_episodes:
        return _from_log(settings)
    source = directory if directory.begun else RunDirectory(settings.initial_episodes or "")
    if not source.begun:
        raise UsageError(
            "no env is named: give --env, or set Env.id; or give a plant's log with --log. Only "
            "episodes from a run or from `collect` bring their own spaces"
        )
    (observation, action), manifest = stored_codecs(source), Manifest.read(source)
    return Source(Spaces(observation.space, action.space, manifest.time_limit), log=manifest.log)


def warn_if_changed(manifest: Manifest, directory: RunDirectory) -> None:
    for name, size in (manifest.log or {}).get("sizes", {}).items():
        if Path(name).is_file() and Path(name).stat().st_size != size:
            log.warning(
                "%s has changed, and this run keeps to its own copy. To use the new rows, start "
                'another with --output-dir, and --set "SimPLe.initial_model=%r"',
                *(name, str(directory.path)),
            )


def _from_log(settings: SimPLe) -> Source:
    from simple_rl.logs import reading

    records = reading.read(settings.log)
    if settings.initial_model:
        earlier = Manifest.read(RunDirectory.existing(settings.initial_model)).log or {}
        for record in records:
            reading.check_period(record, earlier.get("period"), "those of SimPLe.initial_model")
    bundles = steps.bundles(records, settings.log)
    facts: dict[str, Any] = {
        "period": next((each.period for each in records if each.period), None),
        "dated": records[0].dated,
        "sizes": {str(each.path): each.path.stat().st_size for each in records},
        "notes": [line for each in records for line in [each.summary, *each.notes]],
        "warnings": excitation.problems(bundles, settings.log),
    }
    for warning in facts["warnings"]:
        log.warning("%s", warning)
    return Source(steps.spaces_of(records, settings.log), tuple(bundles), facts)
