"""A world model and a learner from outside the package. `extension.gin` uses both."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from simple_rl import extend


class LinearModel(extend.WorldModel):
    """The change in the observation, and the reward, are linear in observation and action."""

    matrix: jax.Array

    def predict(self, history, action):
        observation = history.observations[:, -1]
        inputs = jnp.concatenate([observation, action, jnp.ones((len(action), 1))], axis=1)
        outputs = inputs @ self.matrix
        return observation + outputs[:, :-1], outputs[:, -1]

    def loss(self, batch, keys):
        observation, reward = self.predict(batch.history, batch.actions[:, 0])
        error = ((observation - batch.observations[:, 0]) ** 2).sum(axis=1)
        return {"loss": error + (reward - batch.rewards[:, 0]) ** 2}

    def step(self, state, action, key):
        observation, reward = self.predict(state, action)
        never = jnp.zeros(len(action), bool)
        return state.then(action, observation), extend.Prediction(observation, reward, never, {})


@dataclass(frozen=True)
class Linear(extend.ModelSettings):
    def create(self, layouts, generator):
        if layouts.observation.classes:
            raise extend.UsageError("Linear models real-valued observations only")
        size = layouts.observation.size
        return LinearModel(np.zeros((size + layouts.action.size + 1, size + 1), np.float32))


@dataclass(frozen=True)
class Elites(extend.Learner):
    """Imitates the dreams that paid best: the cross-entropy method."""

    share: float = 0.2
    learning_rate: float = 0.01

    def task(self):
        def loss(policy, batch, keys):
            histories, actions, is_elite = batch
            distribution, _ = policy(histories)
            return {"loss": extend.Weighted(-distribution.log_probability(actions), is_elite)}

        return extend.minibatch_task(loss, extend.Optimizer(self.learning_rate))

    def start(self, policy):
        return self.task().start(policy)

    def update(self, agent, rollout, clock):
        rewards = rollout.outcomes.rewards
        is_elite = rewards.sum(axis=0) >= jnp.quantile(rewards.sum(axis=0), 1 - self.share)
        steps = rollout.histories, rollout.actions, jnp.broadcast_to(is_elite, rewards.shape)
        return extend.descend(self.task(), agent, steps, clock)
