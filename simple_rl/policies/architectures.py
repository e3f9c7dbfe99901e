"""The networks that a policy can be made of."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Array, Float

from simple_rl.config.binding import part
from simple_rl.config.types import Depth, Width
from simple_rl.data.batches import History
from simple_rl.nets.transformer import Transformer, Trunk
from simple_rl.policies.actor_critic import ActorCriticSettings, Torso
from simple_rl.policies.controller import Controller
from simple_rl.policies.convolutional import ConvolutionalPolicy
from simple_rl.policies.incremental import IncrementalPolicy
from simple_rl.policies.mlp import MLPTorso
from simple_rl.policies.policy import PolicySettings
from simple_rl.policies.squashed import SquashedPolicy
from simple_rl.policies.video import VideoPolicy
from simple_rl.spaces.layouts import Layouts


@dataclass(frozen=True)
class MLPPolicy(ActorCriticSettings):
    width: Width = 64
    depth: Depth = 2
    frames: Depth = 1
    torsos: Literal[1, 2] = 2

    def torso(self, layouts: Layouts, generator: np.random.Generator) -> Torso:
        return MLPTorso.create(generator, layouts, self.frames, [self.width] * self.depth)


@dataclass(frozen=True)
class TransformerPolicy(ActorCriticSettings):
    transformer: Transformer = part("Transformer", Transformer())
    torsos: Literal[1, 2] = 1

    @property
    def frames(self) -> int:  # type: ignore[override]
        return self.transformer.history

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.transformer.width

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        sizes = record["transformer"] | {"max_range": tuple(record["transformer"]["max_range"])}
        return cls(Transformer(**sizes), record["torsos"])

    def torso(self, layouts: Layouts, generator: np.random.Generator) -> Torso:
        return TransformerTorso(self.transformer.create(layouts, generator))


class TransformerTorso(Torso):
    trunk: Trunk

    def __call__(self, history: History) -> Float[Array, "batch width"]:
        return self.trunk(self.trunk.serializers.encode(history))[:, -1]


# A policy file may name these and nothing else, so that loading one runs no code of its choosing.
ARCHITECTURES: dict[str, type[PolicySettings]] = {
    "MLPPolicy": MLPPolicy,
    "Controller": Controller,
    "IncrementalPolicy": IncrementalPolicy,
    "SquashedPolicy": SquashedPolicy,
    "TransformerPolicy": TransformerPolicy,
    "ConvolutionalPolicy": ConvolutionalPolicy,
    "VideoPolicy": VideoPolicy,
}
