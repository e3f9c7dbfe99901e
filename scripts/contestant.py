"""One entry in `scripts/race.py`. It trains, and prints its curve as one line of JSON.

It runs in the contestant's own environment, so each imports only its own library.
"""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

EPISODES = 20
BUDGET = 2000  # The real steps that our presets take. Everyone's score there is compared.
MOST_STEPS = 20_000  # For those that learn from a replay.
TASKS = {
    "cartpole": ("CartPole-v1", 475),
    "pendulum": ("Pendulum-v1", -200),
    "acrobot": ("Acrobot-v1", -100),
}
Policy = Callable[[list[Any]], Any]  # An action for each of some observations.
# From RL Baselines3 Zoo's hyperparams/ppo.yml: parallel envs, budget, and the rest.
PPO_SETTINGS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "cartpole": (8, 100_000, {
        "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20,
        "learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left,
    }),
    "pendulum": (4, 100_000, {
        "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4,
    }),
    "acrobot": (16, 1_000_000, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
}  # fmt: skip


class Judge:
    """Scores everyone on the same episodes, with the clock stopped."""

    def __init__(self, task: str, launched: float, least_steps: int) -> None:
        (self.env_id, self.threshold), self.least_steps = TASKS[task], least_steps
        self.launched = launched
        self.curve: list[dict[str, float]] = []

    def stops(self, steps: int, make_policy: Callable[[], Policy]) -> bool:
        """Adds a point to the curve, and says whether the run has shown enough."""
        paused, kilobytes = time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        point = {"steps": steps, "seconds": paused - self.launched, "megabytes": kilobytes / 1000}
        self.curve.append(point | {"score": self._score(make_policy())})
        self.launched += time.time() - paused
        return steps >= self.least_steps and any(x["score"] >= self.threshold for x in self.curve)

    def _score(self, policy: Policy) -> float:
        envs, total = [gymnasium.make(self.env_id) for _ in range(EPISODES)], 0.0
        going = {env: env.reset(seed=10**6 + number)[0] for number, env in enumerate(envs)}
        while going:
            for env, action in zip(list(going), policy(list(going.values())), strict=True):
                going[env], reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if terminated or truncated:
                    del going[env]
        return total / EPISODES


def ours(name: str, task: str, seed: int, judge: Judge) -> None:
    import jax

    import simple_rl

    def load() -> Policy:
        policy = simple_rl.load_policy(run)  # These presets' policies keep no history.
        # What is compiled while the clock is stopped must not warm the cache.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
        return lambda observations: [policy(each) for each in observations]

    def callback(epoch: int, _: float | None) -> bool:
        with open(f"{run}/metrics.jsonl") as rows:
            stops = judge.stops(json.loads(rows.readlines()[-1])["real_steps"], load)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        return stops

    preset, env = ([], TASKS[task][0]) if "general" in name else (task, None)
    with tempfile.TemporaryDirectory() as run:
        steps = MOST_STEPS if env else None
        simple_rl.train(preset, run, seed, ["Eval.episodes=0"], env, callback=callback, steps=steps)


def peer(name: str, task: str, seed: int, judge: Judge) -> None:
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if name == "sb3-ppo":
        copies, budget, settings = PPO_SETTINGS[task]
        env = make_vec_env(TASKS[task][0], copies, seed)
        env = VecNormalize(env) if task == "acrobot" else env
        model, every = PPO("MlpPolicy", env, seed=seed, **settings), 1
    else:
        if name.startswith("sbx"):
            from sbx import SAC
        env, budget, every = make_vec_env(TASKS[task][0], 1, seed), MOST_STEPS, 200
        model = SAC("MlpPolicy", env, learning_rate=1e-3, seed=seed)

    def policy(observations: list[Any]) -> Any:
        seen = getattr(env, "normalize_obs", np.asarray)(np.array(observations))
        return model.predict(seen, deterministic=True)[0]

    class AfterEachUpdate(BaseCallback):
        def _on_rollout_start(self) -> None:
            steps = model.num_timesteps
            self.done = steps % every == 0 and judge.stops(steps, lambda: policy)

        def _on_step(self) -> bool:
            return not self.done

    model.learn(budget, AfterEachUpdate())


if __name__ == "__main__":
    name, task, seed, launched = sys.argv[1:]
    # A cold run differs from the warm one only in its time to the threshold.
    judge = Judge(task, float(launched), least_steps=0 if name.endswith("cold") else BUDGET)
    if name.startswith("ours"):
        ours(name, task, int(seed), judge)
    else:
        peer(name, task, int(seed), judge)
    print(json.dumps(judge.curve))
