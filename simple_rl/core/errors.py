"""The ways in which a command ends early, each with its exit code."""

import difflib
import shlex
from collections.abc import Iterable


class Error(Exception):
    """The work failed. The message is written for the user."""

    exit_code = 1


class UsageError(Error):
    """The command, the config or the data is wrong."""

    exit_code = 2


class Refused(UsageError):
    """A run that is already open declines the command, and is none the worse for it."""


class DamageError(Error):
    """A stored file does not hold what was written to it."""


class Interrupted(SystemExit):
    """A signal stopped the work. Left uncaught, it ends the program with exit code 75."""

    exit_code = 75

    def __init__(self) -> None:
        super().__init__(self.exit_code)

    def __str__(self) -> str:
        return "stopped by a signal; the work is saved, and the same command resumes"


class HostLost(Interrupted):
    def __str__(self) -> str:
        return "another process of the run was stopped or lost; the same commands resume"


class LearnerKilled(HostLost):
    """As if the kill had hit its host's own process. It may lack memory, and then would again."""

    exit_code = 137


class HostFailed(Error):
    """The other hosts cannot be told. `srun` reports the highest code, so none is requeued."""

    exit_code = 78


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A hint at the known name nearest to a misspelled one, to end a message with."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def missing_extra(need: str, extra: str) -> UsageError:
    """Names the extra's own packages, which install however this one was installed."""
    from importlib import metadata  # It is slow to import, and every command imports this module.

    requirements = [line.partition(";") for line in metadata.requires("simple-rl-jax") or ()]
    packages = [name.strip() for name, _, marker in requirements if f'"{extra}"' in marker]
    return UsageError(f"{need} needs the extra '{extra}': run pip install {shlex.join(packages)}")
