"""Settings that are each in range, but cannot work together."""

import logging

from simple_rl.agents.awr import AWR
from simple_rl.agents.backprop import Backprop
from simple_rl.agents.dqn import DQN
from simple_rl.agents.on_policy import Learner
from simple_rl.agents.sac import SAC
from simple_rl.config.parsing import Config
from simple_rl.core.errors import UsageError
from simple_rl.models.model import members_of
from simple_rl.policies.controller import Controller
from simple_rl.policies.incremental import IncrementalPolicy
from simple_rl.policies.squashed import SquashedPolicy
from simple_rl.run.settings import Dreams, SimPLe, Trainer

log = logging.getLogger(__name__)


def check(settings: SimPLe) -> None:
    has_data, trainer = bool(settings.initial_episodes or settings.log.files), settings.trainer
    with_model = ["initial_model", "policy_from_model", "share_trunk", "reward_fn", "done_fn"]
    with_model += ["reward_range", "reward_classes"]
    wanting = [name for name in with_model if getattr(settings, name)]
    members, parts = members_of(settings.model), trainer.optimizer.micro_batches
    readers = [each for each in (settings.model, settings.policy) if each]
    misfits = [type(x).__name__ for x in readers if x.reads_images != bool(settings.images)]
    learns_offline = settings.model or settings.off_policy
    soft = isinstance(settings.learner, SAC), isinstance(settings.policy, SquashedPolicy)
    built_in = isinstance(settings.learner, SAC | AWR | Backprop | Learner)
    analytic = (
        isinstance(settings.learner, Backprop),
        isinstance(settings.policy, Controller | IncrementalPolicy),
    )
    limits, holds_noise = settings.limits, max(settings.noise_hold, settings.class_noise_hold) > 1
    table, baseline = settings.log, settings.baseline.controller
    problems = {
        "Log has columns but no file: give --log, or set Log.files": table.columns
        and not table.files,
        "this model would take Log.context, coming values and the columns of limits for causes: "
        "use NARX, or list such columns in Log.given": (table.context or table.ahead)
        and settings.model
        and not settings.model.skips_setpoints,
        "give Log.track or SimPLe.reward_fn, not both": table.track and settings.reward_fn,
        "a reward that is known needs no SimPLe.reward_classes": settings.reward_classes
        and (settings.reward_fn or table.track),
        "SimPLe.reward_range must be (lowest, highest)": settings.reward_range
        and not settings.reward_range[0] < settings.reward_range[1],
        "SAC and SquashedPolicy work only with each other: start from the preset general for both, "
        "and from base for other learners and policies": built_in and soft[0] != soft[1],
        "Backprop works only with a model, and with Controller or IncrementalPolicy, as they do "
        "only with it: bind both SimPLe.learner and SimPLe.policy": (
            (built_in and analytic[0] != analytic[1]) or (analytic[0] and not settings.dreams_in(0))
        ),
        "under Limits.rate a policy must know its last action, so it needs two frames or more": (
            limits.rate and settings.policy.frames < 2
        ),
        "DQN takes one Discrete action, which has no rate: Limits.rate is for Box actions": (
            limits.rate and isinstance(settings.learner, DQN)
        ),
        "Cloning only imitates, so it cannot learn to keep Limits.observations": (
            limits.observations and settings.offline and not learns_offline
        ),
        "Limits are for a policy, and this run trains none: give Log.track, Log.reward or "
        "SimPLe.reward_fn": (limits.rate or limits.observations)
        and table.files
        and not settings.trains_policy,
        "a baseline needs an env to act in, and a world model to screen its candidates": (
            baseline and (settings.offline or not settings.dreams_in(0))
        ),
        "beside a baseline the policy does not take its own steps, so it cannot learn on-policy": (
            baseline and settings.learn_from_real_steps
        ),
        "an env gives no coming values, so Log.ahead is for a log alone": table.ahead
        and not settings.offline,
        "give Env.track or Log.track, not both": settings.env.track and table.track,
        "Eval.kwargs needs a second copy of the env, and a real system has none: use "
        "Eval.reset_options": settings.eval.kwargs and not settings.env.repeatable,
        "SimPLe.continue_episodes, noise_hold, class_noise_hold and relabel are for learners that "
        "do not need the policy's own latest steps": settings.on_policy_in(0)
        and (settings.continue_episodes or holds_noise or settings.relabel),
        f"{' and '.join(misfits)} cannot read {'images' if settings.images else 'vectors'}: "
        "start from the preset images for images, and from base for vectors": misfits,
        "with SimPLe.real_steps_per_epoch = 0, the run needs SimPLe.initial_episodes and a model": (
            settings.offline and not settings.cloning.steps and not (has_data and learns_offline)
        ),
        "SimPLe.real_streams is larger than SimPLe.real_steps_per_epoch": (
            0 < settings.real_steps_per_epoch < settings.real_streams
        ),
        f"learning from real steps needs SimPLe.temperature = 1, not {settings.temperature}": (
            settings.on_policy_in(0) and settings.temperature != 1
        ),
        "Cloning.steps and SimPLe.initial_share need SimPLe.initial_episodes": (
            not has_data
            and ((settings.cloning.steps and not baseline) or settings.initial_share is not None)
        ),
        f"SimPLe.{', '.join(wanting)} needs a SimPLe.model": wanting and settings.model is None,
        f"each batch, and equally each micro-batch, must serve all {members} ensemble members": (
            trainer.batch_size < members or (parts > 1 and trainer.batch_size % (parts * members))
        ),
        "SimPLe.policy_from_model would overwrite what cloning or model-free epochs taught": (
            settings.policy_from_model and (settings.cloning.steps or settings.model_free_epochs)
        ),
        "SimPLe.final_epoch_decay acts on dreamed iterations, and the last epoch has none": (
            settings.final_epoch_decay and not settings.dreams_in(settings.n_epochs - 1)
        ),
        "this learner does not sample, so SimPLe.temperature would have no effect": (
            settings.temperature != 1 and not settings.learner.sampling.temperature
        ),
    }
    for problem, present in problems.items():
        if present:
            raise UsageError(problem)
    if settings.eval.every and settings.counts_every_step:
        log.warning("Eval.every has no effect here: only the last epoch is evaluated")
    if settings.model and members == 1 and settings.offline:
        log.warning("dreams go unpenalised unless the model reports its disagreement")
    no_baseline = isinstance(settings.learner, DQN | AWR) or not getattr(
        settings.learner, "baseline", True
    )
    if getattr(settings.policy, "threshold", 0) and no_baseline:
        log.warning(
            "ConvolutionalPolicy.threshold has no effect: it acts on the advantages of PPO, and of "
            "REINFORCE with a baseline"
        )


def check_in_use(settings: SimPLe, config: Config) -> None:
    """Refuses a user's setting of the loop that the chosen learner would pass over."""
    trainer, replays = settings.trainer, settings.off_policy
    ignored = {
        "SimPLe.learn_from_real_steps": replays and settings.learn_from_real_steps,
        "world_model/Trainer.steps": (
            trainer.steps_per_real_step and not settings.offline and trainer.steps != Trainer.steps
        ),
        **{
            f"Dreams.{name}": isinstance(settings.learner, SAC | Backprop | AWR)
            for name, value in vars(settings.dreams).items()
            if value != getattr(Dreams, name)
        },
    }
    for key, binding in config.bindings.items():
        if ignored.get(key) and not binding.ours:
            name, other = type(settings.learner).__name__, "images" if settings.images else "base"
            cause = "under Trainer.steps_per_real_step" if "Trainer" in key else f"under {name}"
            raise UsageError(
                f"{binding.where}: {key} has no effect {cause}; the preset {other} uses it"
            )
