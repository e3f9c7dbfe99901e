"""What a config says of a log."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from annotated_types import Interval
from pydantic import NonNegativeInt, Strict, StrictFloat

from simple_rl.config.types import Positive

if TYPE_CHECKING:
    Name = str
else:  # A whole number names a column by its position, from 0, and becomes a `Position`.
    Name = str | Annotated[NonNegativeInt, Strict()]
Range = tuple[float, float]
MOST_AHEAD = 200
NAMING = (
    *("time", "actions", "measured", "given", "track", "reward", "order", "episode"),
    *("tag", "value", "valid", "where", "context", "ahead", "weights"),
)


class Position(str):
    """The name of a column that was given by its position."""


@dataclass(frozen=True)
class Log:
    """A row holds what was measured at its time, and the action applied until the next row."""

    files: tuple[str, ...] | str = ()
    time: Name | tuple[Name, Name] | None = None  # A column, or one of dates and one of times.
    period: Positive | None = None
    actions: dict[Name, Range | None] | tuple[Name, ...] = ()  # With bounds, or not.
    measured: tuple[Name, ...] = ()
    given: tuple[Name, ...] = ()
    context: tuple[Name, ...] = ()
    ahead: dict[Name, Annotated[int, Interval(ge=1, le=MOST_AHEAD)]] = field(default_factory=dict)
    track: dict[Name, Name | StrictFloat] = field(default_factory=dict)  # A column or a number.
    weights: dict[Name, Positive] = field(default_factory=dict)
    reward: Name | None = None
    order: tuple[Name, ...] = ()  # Of the columns in an env's observation, if that has no names.
    episode: Name | None = None
    valid: dict[Name, Range] = field(default_factory=dict)
    where: dict[Name, str | StrictFloat] = field(default_factory=dict)
    tag: Name | None = None  # Of a long table, with `value`.
    value: Name | None = None
    feedthrough: bool | None = None  # Whether a row's readings already answer to its action.
    sheet: str | None = None  # Of a workbook. By default, the one that has the columns.
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.files, str):
            object.__setattr__(self, "files", (self.files,))
        # A whole number is a setpoint's position only if the reading is named so too.
        targets = {
            x: _named(y) if isinstance(x, int) or isinstance(y, str) else float(y)
            for x, y in self.track.items()
        }
        object.__setattr__(self, "track", targets)
        for name in NAMING:
            object.__setattr__(self, name, _named(getattr(self, name)))
        for name, bounds in [*self.bounds.items(), *self.valid.items()]:
            if bounds and not bounds[0] < bounds[1]:
                raise ValueError(f"the bounds of {name!r} must be (low, high), not {bounds}")
        if strangers := [name for name in self.track if name not in self.measured]:
            raise ValueError(f"track names {strangers[0]!r}, which is not in Log.measured")
        if strangers := [name for name in self.valid if name not in self.numbers]:
            raise ValueError(f"valid names {strangers[0]!r}, which is not among the log's columns")
        if strangers := [name for name in self.ahead if name not in self.known]:
            raise ValueError(f"ahead names {strangers[0]!r}, which is not in Log.context or given")
        if self.weights and set(self.weights) != set(self.track):
            raise ValueError(f"weights must name each of the tracked readings, {[*self.track]}")
        if self.track and self.reward:
            raise ValueError("give track or reward, not both")
        both = [name for name in self.context if name in self.given]
        roles = Counter([*self.observed, *self.coming, *self.actions, *self.where, *both])
        if twice := [name for name, count in roles.items() if count > 1]:
            raise ValueError(
                f"{twice[0]!r} must be in just one of actions, measured, given, context, where"
            )
        if self.files and not (self.actions and self.measured):
            raise ValueError("a log needs Log.actions and Log.measured, each a list of its columns")

    def with_context(self, names: list[str]) -> Self:
        """Adds those that it lacks. If the readings go by position, so does a name of digits."""
        by_position = all(isinstance(name, Position) for name in self.measured)
        unlisted = (name for name in dict.fromkeys(names) if name not in self.numbers)
        added = [Position(x) if by_position and x.isdigit() else x for x in unlisted]
        return replace(self, context=(*self.context, *added))

    @property
    def bounds(self) -> dict[str, Range | None]:
        """Of each action, or None where they are to be the data's."""
        return self.actions if isinstance(self.actions, dict) else dict.fromkeys(self.actions)

    @property
    def setpoints(self) -> list[str]:
        """With the context: columns that move the controller, and the plant only through it."""
        named = [x for x in self.track.values() if isinstance(x, str) and x not in self.measured]
        return list(dict.fromkeys([*named, *self.context]))

    @property
    def known(self) -> list[str]:
        """The observed columns that are not predicted."""
        return [*self.given, *(name for name in self.setpoints if name not in self.given)]

    @property
    def observed(self) -> list[str]:
        return [*self.measured, *self.known]

    @property
    def coming(self) -> dict[str, tuple[str, int]]:
        """The parts of the observation that `ahead` adds, each with its column and its lead."""
        leads = ((name, lead + 1) for name, count in self.ahead.items() for lead in range(count))
        return {coming_name(*each): each for each in leads}

    @property
    def numbers(self) -> list[str]:
        """Every column that is read as numbers."""
        rewards = [self.reward] if self.reward else []
        return list(dict.fromkeys([*self.observed, *self.actions, *rewards]))

    @property
    def channels(self) -> list[str]:
        """Every column that may be a tag of a long table, or have a file to itself."""
        return [*self.numbers, *self.where]

    @property
    def times(self) -> list[str]:
        return [self.time] if isinstance(self.time, str) else list(self.time or ())

    @property
    def columns(self) -> list[str]:
        others = (x for x in (self.episode, self.tag, self.value) if x is not None)
        return list(dict.fromkeys([*self.channels, *self.times, *others]))


def coming_name(column: str, lead: int) -> str:
    return f"{column}[+{lead}]" if lead else column


def _named(value: Any) -> Any:
    if isinstance(value, dict):
        return {_named(name): each for name, each in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(_named, value))
    return Position(value) if isinstance(value, int) else value


def matching(name: str) -> list[Path]:
    """The file of this name, or else those that it matches as a pattern."""
    path = Path(name)
    return [path] if path.is_file() else sorted(path.parent.glob(path.name or "?"))
