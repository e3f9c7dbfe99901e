"""Lets weights hold things that are no arrays, as Equinox's own layers do.

Such a leaf is swapped for a stand-in that behaves like it, and that JAX counts as structure.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Function:
    original: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.original(*arguments, **options)


def _stand_in(base: type, original: type) -> Any:
    members = {"original": property(lambda self: original(self))}
    return jax.tree_util.register_static(type(f"Static{original.__name__}", (base,), members))


_VALUES = {kind: _stand_in(int if kind is bool else kind, kind) for kind in (bool, int, float, str)}
_STAND_INS = (_Function, *_VALUES.values())


def pinned(tree: Any) -> Any:
    """Within Equinox's layers a number is a setting, as a dropout's. Elsewhere it is a weight."""

    def pin(leaf: Any, kinds: tuple[type, ...] = (str,)) -> Any:
        if _is_layer(leaf):
            return jax.tree.map(lambda x: pin(x, tuple(_VALUES)), leaf)
        if type(leaf) in kinds:
            return _VALUES[type(leaf)](leaf)
        return _Function(leaf) if callable(leaf) else leaf

    return jax.tree.map(pin, tree, is_leaf=_is_layer)


def unpinned(tree: Any) -> Any:
    def is_pinned(node: Any) -> bool:
        return isinstance(node, _STAND_INS)

    return jax.tree.map(lambda x: x.original if is_pinned(x) else x, tree, is_leaf=is_pinned)


def _is_layer(node: Any) -> bool:
    return type(node).__module__.startswith("equinox.nn.")
