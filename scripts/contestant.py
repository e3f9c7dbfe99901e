"""One entry in `scripts/race.py`: trains until it reaches the threshold, and prints one JSON line.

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
# The env, the threshold, and the most that an episode can pay.
TASKS = {
    "cartpole": ("CartPole-v1", 475, 500),
    "pendulum": ("Pendulum-v1", -200, 0),
    "acrobot": ("Acrobot-v1", -100, 0),
}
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

    def __init__(self, task: str, launched: float) -> None:
        self.task, self.launched = task, launched
        self.result: dict[str, float] = {}

    def passes(self, steps: int, make_policy: Callable[[], Callable[[Any], Any]]) -> bool:
        paused = time.time()
        if reached := self._reaches(make_policy()):
            self.result = {"steps": steps, "seconds": paused - self.launched}
        self.launched += time.time() - paused
        return reached

    def _reaches(self, policy: Callable[[Any], Any]) -> bool:
        env_id, threshold, most = TASKS[self.task]
        env, total = gymnasium.make(env_id), 0.0
        for episode in range(EPISODES):
            observation, ended = env.reset(seed=10**6 + episode)[0], False
            while not ended:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total, ended = total + float(reward), terminated or truncated
            if total + most * (EPISODES - episode - 1) < threshold * EPISODES:
                return False
        return True


def ours(task: str, seed: int, judge: Judge) -> None:
    import simple_rl

    def callback(epoch: int, _: float | None) -> bool:
        with open(f"{run}/metrics.jsonl") as rows:
            steps = json.loads(rows.readlines()[-1])["real_steps"]
        return judge.passes(steps, lambda: simple_rl.load_policy(run))

    with tempfile.TemporaryDirectory() as run:
        simple_rl.train(task, run, seed, ["Eval.episodes=0"], callback=callback)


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
        if name == "sbx-sac":
            from sbx import SAC
        env, budget, every = make_vec_env(TASKS[task][0], 1, seed), 20_000, 200
        model = SAC("MlpPolicy", env, learning_rate=1e-3, seed=seed)

    def policy(observation: Any) -> Any:
        seen = getattr(env, "normalize_obs", np.asarray)(observation)
        return model.predict(seen, deterministic=True)[0]

    class AfterEachUpdate(BaseCallback):
        def _on_rollout_start(self) -> None:
            steps = model.num_timesteps
            self.done = steps and steps % every == 0 and judge.passes(steps, lambda: policy)

        def _on_step(self) -> bool:
            return not self.done

    model.learn(budget, AfterEachUpdate())


if __name__ == "__main__":
    name, task, seed, launched = sys.argv[1:]
    judge = Judge(task, float(launched))
    if name.startswith("ours"):
        ours(task, int(seed), judge)
    else:
        peer(name, task, int(seed), judge)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(json.dumps(judge.result | {"megabytes": megabytes}))
