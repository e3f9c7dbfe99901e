"""Where a run's spaces and first episodes come from: an env, a plant's log, or another run."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from simple_rl.core.errors import UsageError
from simple_rl.data.episodes import EpisodeBatch, EpisodeId
from simple_rl.data.replay import filled
from simple_rl.envs import goals
from simple_rl.envs.client import EnvClient
from simple_rl.envs.pool import EnvPool
from simple_rl.envs.stepping import blamed
from simple_rl.logs import excitation, sequences
from simple_rl.models.model import Prediction
from simple_rl.models.simulator import Rules
from simple_rl.run import collector
from simple_rl.run.settings import SimPLe
from simple_rl.run.state import stored_codecs
from simple_rl.spaces import images
from simple_rl.spaces.codec import Codec, Codecs
from simple_rl.spaces.fields import flat_mask
from simple_rl.spaces.structure import MASK, Spaces
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest
from simple_rl.trainer import devices

log = logging.getLogger(__name__)
FIRST = EpisodeId(0, 0, 0)


class Source(NamedTuple):
    spaces: Spaces
    bundles: tuple[EpisodeBatch, ...] = ()  # Of a log that the run does not hold yet.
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


def codecs_of(
    settings: SimPLe, spaces: Spaces, relabels: bool, envs: EnvPool | None, earlier: Codecs | None
) -> Codecs:
    """Masks stay as in `earlier`, those of the run itself or of the policy that is to act."""
    given = [*settings.env.given, *settings.log.known, *[goals.DESIRED] * relabels]
    read = functools.partial(Codecs.of, spaces.observation, spaces.action, settings.images, given)
    codecs = read()
    if codecs.observation.layout.mixed and (misfits := _misfits(settings)):
        raise UsageError(
            f"{misfits} cannot read images together with other parts, as in {spaces.observation}: "
            "start from the preset images"
        )
    if earlier is None:
        _warn_of_pictures(codecs.observation)
    if earlier is None and settings.initial_model:
        earlier = stored_codecs(RunDirectory.existing(settings.initial_model))
    if earlier.observation.beside if earlier else _has_mask_beside(settings, codecs, envs):
        codecs = read(mask_beside=True)
    sequences.mark_tracks(codecs.observation, settings.log)
    settings.limits.mark(codecs)
    return codecs


def _misfits(settings: SimPLe) -> str:
    """The model and the policy, if they cannot read a frame with a flat array beside it."""
    readers = settings.model, settings.policy
    return " and ".join(type(x).__name__ for x in readers if x and not x.reads_mixed)


def _warn_of_pictures(codec: Codec) -> None:
    for field in codec.flat_fields:
        if images.is_picture(field.space) or (field.dtype == np.uint8 and field.size >= 1024):
            log.warning(
                "%s, of shape %s, may be an image, but is read as %s separate numbers. To read it "
                "as one, make it a bounded Box of two to four axes, and pass --config images",
                *(field.name, field.shape, f"{field.size:,}"),
            )


def _has_mask_beside(settings: SimPLe, codecs: Codecs, envs: EnvPool | None) -> bool:
    """Only a reset can tell. It is that of the first episode, which then goes on from it."""
    classes = sum(codecs.layouts.action.classes)
    if not classes or codecs.layouts.action.mask:
        return False
    if envs is None or (settings.offline and settings.eval.episodes == 0):
        source = RunDirectory(settings.initial_episodes or "")
        return source.begun and bool(stored_codecs(source).observation.beside)

    def first_info(env: EnvClient) -> Iterator[dict[str, Any]]:
        with blamed(f"{FIRST}, at its reset"):
            yield env.foresee(collector.seed_at(settings.seed, FIRST))[1]

    [info] = envs.run([first_info])
    named = any(part.name == f"observations/{MASK}" for part in codecs.layouts.observation.parts)
    if MASK not in info and not named:
        return False
    if codecs.observation.images and (misfits := _misfits(settings)):
        raise UsageError(
            f"the env has an action mask, and {misfits} would ignore it: start from the preset "
            "images, or take the mask out of the env"
        )
    if named or len(flat_mask(info[MASK])) != classes:
        raise UsageError(f"the env's {MASK} must have {classes} entries, one for each class")
    return True


def rewarded(bundle: EpisodeBatch, codecs: Codecs, rules: Rules) -> EpisodeBatch:
    """A log's steps with the rewards of `SimPLe.reward_fn`, which set the scale of all costs."""
    seen = np.apply_along_axis(filled, 0, codecs.observation.encode(bundle.arrays))
    rows, nothing = np.arange(bundle.steps) + bundle.positions()[0], np.zeros(bundle.steps)
    steps: Any = seen[rows], codecs.action.encode(bundle.arrays), seen[rows + 1], nothing
    with devices.single_precision():
        rewards = rules.apply(
            steps[0], steps[1], Prediction(steps[2], steps[3], steps[3], {})
        ).reward
    return bundle._replace(arrays=bundle.arrays | {"rewards": np.asarray(rewards, float)})


def _from_log(settings: SimPLe) -> Source:
    from simple_rl.logs import reading

    records = reading.read(settings.log)
    if settings.initial_model:
        earlier = Manifest.read(RunDirectory.existing(settings.initial_model)).log or {}
        for record in records:
            reading.check_period(record, earlier.get("period"), "those of SimPLe.initial_model")
    bundles = sequences.bundles(records, settings.log)
    facts: dict[str, Any] = {
        "period": next((each.period for each in records if each.period), None),
        "dated": records[0].dated,
        "notes": [line for each in records for line in [each.summary, *each.notes]],
        "warnings": excitation.problems(bundles, settings.log),
    }
    for warning in facts["warnings"]:
        log.warning("%s", warning)
    return Source(sequences.spaces_of(records, settings.log), tuple(bundles), facts)
