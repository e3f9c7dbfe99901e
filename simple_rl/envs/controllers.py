"""A user's controller. It runs beside the env, so it sees each observation as the env made it."""

import copy
import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from simple_rl.core.errors import Error, Interrupted, UsageError
from simple_rl.envs.making import EnvError


class UserController:
    """`source` is the controller, or a class or a function of no arguments that makes one."""

    def __init__(self, source: Callable[..., Any]) -> None:
        makes_one = inspect.isclass(source) or _accepts(source)
        self._controller = _called(source) if makes_one else source
        if not callable(self._controller):
            raise UsageError(
                f"the controller is {self._controller!r:.80}, which cannot be called with an "
                "observation"
            )
        self._keywords = _keywords(self._controller)

    def reset(self, seed: int) -> None:
        if reset := getattr(self._controller, "reset", None):
            _called(reset, **({"seed": seed} if "seed" in _keywords(reset) else {}))

    def __call__(self, observation: Any, **offered: Any) -> Any:
        """Of what is `offered`, it gets what it has a parameter for."""
        wanted = {x: y for x, y in offered.items() if x in self._keywords and y is not None}
        return _called(self._controller, copy.deepcopy(observation), **wanted)


def _called(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (Error, Interrupted):
        raise
    except Exception as error:
        raise EnvError(f"the controller raised:\n{traceback.format_exc().rstrip()}") from error


def _accepts(function: Callable[..., Any]) -> bool:
    """Whether it needs no argument. One that takes `*args` is taken to want the observation."""
    with suppress(TypeError, ValueError):
        signature = inspect.signature(function)
        signature.bind()
        return all(x.kind != x.VAR_POSITIONAL for x in signature.parameters.values())
    return False


def _keywords(function: Callable[..., Any]) -> set[str]:
    with suppress(ValueError):  # Some that are written in C have no signature.
        return set(inspect.signature(function).parameters)
    return set()
