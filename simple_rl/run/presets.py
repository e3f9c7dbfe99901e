"""Which preset a run gets when none is named."""

from simple_rl.config import parsing
from simple_rl.config.binding import Builder
from simple_rl.envs import games, making
from simple_rl.envs.pool import PoolCache
from simple_rl.run.settings import KNOWN
from simple_rl.spaces import images, structure
from simple_rl.storage.directory import RunDirectory
from simple_rl.storage.manifest import Manifest

# Bindings that mean nothing to `general`. A command that has one was written for `base`.
ONLY_IN_BASE = (
    *("PPO.", "DQN.", "REINFORCE.", "AWR.", "Dreams.", "Cloning.", "MLPPolicy."),
    *("ConvolutionalPolicy.", "Video."),
    *("Serialized.", "Transformer.", "TransformerPolicy.", "SimPLe.recording"),
    *("SimPLe.model_free_epochs", "SimPLe.learn_from_real_steps", "SimPLe.final_epoch_decay"),
    *("SimPLe.policy_from_model", "SimPLe.share_trunk", "Trainer.steps ", "optax.adam."),
)
PARTS_OF_GENERAL = {
    "SimPLe.model": "Ensemble",
    "SimPLe.policy": "SquashedPolicy",
    "SimPLe.learner": "SAC",
}


def fitting(asked: parsing.Config, opener: PoolCache) -> str:
    """The games are known by name. Any other env is opened, to see its spaces."""
    if names_log(asked):
        return "log"
    settings: making.Env = Builder(asked, KNOWN).build(parsing.Reference("Env", call=True))
    if games.is_atari(settings.id) and settings.kwargs.get("obs_type") != "ram":
        return for_images(asked, "arcade", "atari_cpu")
    if "MinAtar/" in (settings.id or ""):
        return for_images(asked, "small_arcade", "minatar")
    if settings.id is None and not opener.factory:  # The spaces will come with the episodes.
        source = asked.bindings.get("SimPLe.initial_episodes")
        run = RunDirectory(str(source.value)) if source else None
        if run and run.begun and "images" in Manifest.read(run).spaces:
            return for_images(asked)
        return for_vectors(asked)
    space = opener(settings).spaces.observation
    shows_images = any(images.looks_like_image(leaf) for _, leaf in structure.leaves(space))
    return for_images(asked) if shows_images else for_vectors(asked)


def for_images(
    asked: parsing.Config, like_general: str = "pixels", like_base: str = "images"
) -> str:
    return like_general if for_vectors(asked) == "general" else like_base


def names_log(table: parsing.Config) -> bool:
    return any(key.startswith("Log.") for key in table.bindings)


def lacks_one(table: parsing.Config) -> bool:
    """Whether a config of a log includes no preset, and is no run's whole config either."""
    whole = "SimPLe.trainer" in table.bindings or any(x.ours for x in table.bindings.values())
    return names_log(table) and not whole


def for_vectors(asked: parsing.Config) -> str:
    for key, binding in asked.bindings.items():
        other_part = (
            key in PARTS_OF_GENERAL
            and isinstance(binding.value, parsing.Reference)
            and (binding.value.name.rpartition("/")[2] != PARTS_OF_GENERAL[key])
        )
        if (
            other_part
            or key.startswith("cloning/")
            or f"{key.rpartition('/')[2]} ".startswith(ONLY_IN_BASE)
        ):
            return "base"
    return "general"
