"""Model-predictive control of the vessel: try many plans in the model, and begin the best."""

import numpy as np

import simple_rl


class Planner:
    """Called as a policy is."""

    def __init__(self, run, candidates=200, steps=20):
        self.model, self.shape = simple_rl.load_model(run), (candidates, steps)
        self.random, self.rows, self.vents = np.random.default_rng(0), [], [0.5]

    def __call__(self, row):
        self.rows.append(row)
        # Always as long a past, so that the model is compiled once.
        rows = ([self.rows[0]] * self.model.history + self.rows)[-self.model.history :]
        vents = ([self.vents[0]] * self.model.history + self.vents)[1 - self.model.history :]
        # Each plan moves at its own pace for a few steps, within the rate, and then holds still.
        paces = self.random.uniform(-0.15, 0.15, (self.shape[0], 1))
        plans = np.clip(vents[-1] + paces * np.minimum(np.arange(1, self.shape[1] + 1), 3), 0, 1)
        past = {name: [each[name] for each in rows] for name in row}
        forecast = self.model.predict(past, {"vent": vents}, {"vent": plans})
        self.vents.append(float(plans[np.argmax(forecast.reward.sum(1)), 0]))
        return {"vent": self.vents[-1]}
