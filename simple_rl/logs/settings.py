"""What a config says of a log."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import StrictFloat


@dataclass(frozen=True)
class Log:
    """A row holds what was measured at its time, and the action applied until the next row."""

    files: tuple[str, ...] | str = ()
    time: str | tuple[str, str] | None = None  # A column, or one of dates and one of times.
    actions: dict[str, tuple[float, float] | None] | tuple[str, ...] = ()  # With bounds, or not.
    measured: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    track: dict[str, str | StrictFloat] = field(default_factory=dict)  # A column or a number.
    reward: str | None = None
    order: tuple[str, ...] = ()  # Of the columns in an env's observation, if that has no names.
    episode: str | None = None
    sheet: str | None = None  # Of a workbook. By default, the one that has the columns.
    day_first: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if isinstance(self.files, str):
            object.__setattr__(self, "files", (self.files,))
        for name, bounds in self.bounds.items():
            if bounds and not bounds[0] < bounds[1]:
                raise ValueError(f"the bounds of {name!r} must be (low, high), not {bounds}")
        if strangers := [name for name in self.track if name not in self.measured]:
            raise ValueError(f"track names {strangers[0]!r}, which is not in Log.measured")
        if self.track and self.reward:
            raise ValueError("give track or reward, not both")
        if twice := [
            x for x, count in Counter([*self.observed, *self.actions]).items() if count > 1
        ]:
            raise ValueError(f"{twice[0]!r} must be just one of an action, measured and given")
        if self.files and not (self.actions and self.measured):
            raise ValueError("a log needs Log.actions and Log.measured, each a list of its columns")

    @property
    def bounds(self) -> dict[str, tuple[float, float] | None]:
        """Of each action, or None where they are to be the data's."""
        return self.actions if isinstance(self.actions, dict) else dict.fromkeys(self.actions)

    @property
    def setpoints(self) -> list[str]:
        """Columns that move the controller, and the plant only through it."""
        named = [x for x in self.track.values() if isinstance(x, str) and x not in self.measured]
        return list(dict.fromkeys(named))

    @property
    def known(self) -> list[str]:
        """The observed columns that are not predicted."""
        return [*self.given, *(name for name in self.setpoints if name not in self.given)]

    @property
    def observed(self) -> list[str]:
        return [*self.measured, *self.known]

    @property
    def numbers(self) -> list[str]:
        """Every column that is read as numbers."""
        rewards = [self.reward] if self.reward else []
        return list(dict.fromkeys([*self.observed, *self.actions, *rewards]))

    @property
    def times(self) -> list[str]:
        return [self.time] if isinstance(self.time, str) else list(self.time or ())

    @property
    def columns(self) -> list[str]:
        episodes = [self.episode] if self.episode else []
        return list(dict.fromkeys([*self.numbers, *self.times, *episodes]))


def matching(name: str) -> list[Path]:
    """The file of this name, or else those that it matches as a pattern."""
    path = Path(name)
    return [path] if path.is_file() else sorted(path.parent.glob(path.name or "?"))
