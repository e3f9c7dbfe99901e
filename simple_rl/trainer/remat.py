"""Rematerialisation (gradient checkpointing). A model marks its blocks, and the trainer decides."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax

_wanted = ContextVar("rematerialize", default=False)


@contextmanager
def rematerializing(wanted: bool) -> Iterator[None]:
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def recomputed(block: Callable[..., Any], *inputs: Any) -> Any:
    """`block(*inputs)`. Under `Optimizer.rematerialize`, the gradient keeps only the inputs."""
    return jax.checkpoint(lambda *x: block(*x))(*inputs) if _wanted.get() else block(*inputs)
