"""Shares compiled functions among the runs of one process, wherever that cannot change a result.

Tracing takes seconds even when the compile cache is warm. A function is shared only if it is made
of nothing but our own code and plain values. Anyone else's code may read state that has changed
since it was traced, so it is traced anew.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax

OURS = ("simple_rl.", "optax.")


def compiled(name: str, function: Callable[..., Any], *settings: Any, **options: Any) -> Any:
    """`function` under `jax.jit` with these options, and with `settings` as its first arguments."""
    bound = functools.partial(function, *settings)
    try:
        return _shared(name, _Keyed(fingerprint(bound), bound), **options)
    except Foreign:
        return _jit(name, bound, **options)


class Foreign(Exception):
    pass


def fingerprint(value: Any) -> Any:
    """Equal only for values that behave alike. Raises Foreign where that cannot be told."""
    kind = type(value)
    if kind in (type(None), bool, int, float, str, range):
        return repr(value)
    if kind is functools.partial:
        return kind, fingerprint((value.func, value.args, tuple(value.keywords.items())))
    if (
        kind is types.FunctionType
        and str(value.__module__).startswith(OURS)
        and not value.__closure__
    ):
        return value
    ours = kind.__module__.startswith(OURS)
    if kind is tuple or (ours and isinstance(value, tuple)):
        return kind, *map(fingerprint, value)
    if ours and dataclasses.is_dataclass(value) and kind.__dataclass_params__.frozen:
        return kind, *(fingerprint(getattr(value, x.name)) for x in dataclasses.fields(value))
    raise Foreign


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    function: Callable[..., Any] = field(compare=False)


@functools.lru_cache(64)
def _shared(name: str, keyed: _Keyed, **options: Any) -> Any:
    return _jit(name, keyed.function, **options)


def _jit(name: str, function: Callable[..., Any], **options: Any) -> Any:
    def named(*arguments: Any) -> Any:
        return function(*arguments)

    named.__name__ = named.__qualname__ = name
    return jax.jit(named, **options)
