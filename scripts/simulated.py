"""Unlike plants of our own, to write logs and to say what a controller is really worth.

python -m scripts.simulated PLANT FILE writes a log of one, or of the `reservoir`.
"""

import csv
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

Row = dict[str, float]
Control = Callable[[Row], Row]


class Plant:
    """Each loop is an action, the reading that it is to hold, and that reading's setpoint."""

    actions: dict[str, tuple[float, float]]
    readings: dict[str, tuple[float, float]]  # With the range of their setpoints.
    given: tuple[str, ...] = ()
    noise: float
    rest: tuple[float, ...]  # The actions at the start.
    gain: tuple[float, ...]  # Of a cautious PI, with its reset time in rows.
    reset_time: float
    delay: int
    rate: float

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.state = np.array([np.mean(each) for each in self.readings.values()])
        self.felt, self.load = np.array(self.rest), 0.0
        self.on_the_way = deque([self.felt] * self.delay)

    def read(self) -> Row:
        values = self.state + self.random.normal(0, self.noise, len(self.state))
        return dict(zip(self.readings, values, strict=True))

    def step(self, action: Row) -> None:
        self.on_the_way.append(np.array([action[name] for name in self.actions]))
        self.load += -0.02 * self.load + self.random.normal(0, 0.2)  # Its deviation is about 1.
        self.advance(self.on_the_way.popleft())

    def advance(self, action: np.ndarray) -> None:
        raise NotImplementedError

    @classmethod
    def gin(cls) -> list[str]:
        return [
            f"Log.actions = {cls.actions}",
            f"Log.measured = {list(cls.readings)}",
            f"Log.given = {list(cls.given)}",
            f"Log.track = { {name: f'{name} setpoint' for name in cls.readings} }",
            f"Log.weights = {dict.fromkeys(cls.readings, 1)}",
            f"Limits.rate = {dict.fromkeys(cls.actions, cls.rate)}",
        ]


class Level(Plant):
    """A pump fills a tank that others draw on. The level integrates, in metres."""

    actions, readings, given = {"pump": (0, 60)}, {"level": (1.2, 3.2)}, ("draw",)
    noise, rest, gain, reset_time, delay, rate = 0.01, (30.0,), (9.0,), 90, 2, 8

    def read(self) -> Row:
        return super().read() | {"draw": 30 + 3 * self.load + self.random.normal(0, 0.2)}

    def advance(self, action: np.ndarray) -> None:
        self.felt = self.felt + (action - self.felt) / 2
        self.state = np.clip(self.state + 0.004 * (self.felt - 30 - 3 * self.load), 0, 5)


class Zones(Plant):
    """Two zones of an oven, in kelvin, whose heaters in watts each warm the other too."""

    actions = dict.fromkeys(("front power", "back power"), (0, 4000))
    readings = dict.fromkeys(("front", "back"), (470, 520))
    noise, rest, gain, reset_time, delay, rate = 0.4, (1950.0, 1950.0), (7.0, 7.0), 25, 3, 400

    def advance(self, action: np.ndarray) -> None:
        self.felt = self.felt + (action - self.felt) / 3
        heat = np.array([[0.08, 0.02], [0.03, 0.07]]) @ self.felt
        self.state = self.state + (300 + self.load + heat - self.state) / np.array([20, 28])


class Pressure(Plant):
    """A vent lets a vessel down, so its gain is negative and varies fourfold. In bar."""

    actions, readings = {"vent": (0, 1)}, {"pressure": (0.045, 0.085)}
    noise, rest, gain, reset_time, delay, rate = 0.0003, (0.5,), (-2.5,), 10, 1, 0.15

    def advance(self, action: np.ndarray) -> None:
        out = (0.15 + action) * np.sqrt(self.state / 0.065) / 0.65
        self.state = np.maximum(self.state + 0.004 * (1 + 0.01 * self.load - out), 1e-3)


PLANTS = {each.__name__.lower(): each for each in (Level, Zones, Pressure)}


def pi(plant: type[Plant], boldness: float = 1.0) -> Control:
    integral, gain = np.array(plant.rest), boldness * np.array(plant.gain)
    low, high = np.transpose(list(plant.actions.values()))

    def control(row: Row) -> Row:
        errors = np.array([row[f"{name} setpoint"] - row[name] for name in plant.readings])
        wish = integral + gain * errors
        integral[:] += gain * errors / plant.reset_time * (low < wish) * (wish < high)
        return dict(zip(plant.actions, wish.clip(low, high), strict=True))

    return control


def run(
    kind: type[Plant], control: Control, rows: int, seed: int, moves: bool = True
) -> Iterator[Row]:
    """With setpoints that jump every 120 rows, or else stand still."""
    plant, wishes = kind(seed), np.random.default_rng([seed, 1])
    for number in range(rows):
        if number % 120 == 0:
            setpoints = {
                f"{name} setpoint": wishes.uniform(*ends) if moves else np.mean(ends)
                for name, ends in kind.readings.items()
            }
        row = plant.read() | setpoints
        plant.step(action := control(row))
        yield row | action


def mean_error(kind: type[Plant], rows: list[Row]) -> float:
    """As `Log.track` has it."""
    errors = [
        abs(after[name] - before[f"{name} setpoint"])
        for before, after in itertools.pairwise(rows)
        for name in kind.readings
    ]
    return float(np.sum(errors) / (len(rows) - 1))


def reservoir(control: Callable[..., Row] | None, rows: int, seed: int) -> Iterator[Row]:
    """Half-hours of a pump under a tariff, in kW and metres. With no control, a PI holds a level.

    The reserve that must be kept is larger by day. Neither it nor the price moves the water.
    """
    random, hours = np.random.default_rng(seed), np.arange(rows + 17) / 2 % 24
    price = np.select([hours < 6, abs(hours - 18) < 3], [0.08, 0.4], 0.2)
    reserve = np.where(abs(hours - 14) < 8, 2.0, 1.5)
    level, integral, wanted = 3.0, 30.0, random.uniform(2.2, 3.8, rows // 96 + 1)
    for now in range(rows):
        demand = 30 + 10 * np.sin((hours[now] - 7) / 24 * 2 * np.pi) + random.normal(0, 2)
        row = {"level": level + random.normal(0, 0.01), "demand": demand}
        row |= {"price": price[now], "reserve": reserve[now]}
        if control:
            pump = control(row, ahead={"price": price[now + 1 : now + 17]})["pump"]
        else:
            error = wanted[now // 96] - row["level"]
            integral += 2 * error
            pump = np.clip(integral + 30 * error, 0, 70)
        level += 0.006 * (pump - demand)
        yield row | {"pump": pump}


def write(path: Path, rows: list[Row]) -> None:
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        table.writeheader()
        table.writerows({name: f"{value:.5g}" for name, value in row.items()} for row in rows)


if __name__ == "__main__":
    chosen = PLANTS.get(sys.argv[1])
    logged = run(chosen, pi(chosen), 2000, 0) if chosen else reservoir(None, 2000, 0)
    write(Path(sys.argv[2]), list(logged))
