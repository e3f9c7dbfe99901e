"""Pytrees as named arrays, and back. JAX is imported late, so that `status` can do without."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from simple_rl.core.errors import UsageError
from simple_rl.storage.archive import Arrays

Tree = TypeVar("Tree")


class Misfit(UsageError):
    pass


def to_arrays(tree: object) -> Arrays:
    import jax

    leaves, structure = jax.tree.flatten(tree)
    return dict(zip(_names(structure), map(_plain, leaves), strict=True))


def _plain(leaf: Any) -> NDArray[Any]:
    import jax

    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _is_key(leaf: Any) -> bool:
    import jax

    return isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@functools.lru_cache(16)
def _names(structure: Any) -> list[str]:
    """Finding them would be a third of a checkpoint's cost."""
    import jax

    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]


def from_arrays(template: Tree, arrays: Mapping[str, NDArray[Any]]) -> Tree:
    """`template` with the stored values as its leaves. Names and shapes must all agree."""
    import jax

    wanted = to_arrays(template)
    misfits = [
        f"{name} is stored as {_shape(arrays, name)} and would be {_shape(wanted, name)}"
        for name in sorted({*wanted, *arrays})
        if _shape(arrays, name) != _shape(wanted, name)
    ]
    if misfits:
        more = f" (and {len(misfits) - 1} more)" if len(misfits) > 1 else ""
        raise Misfit(f"the stored weights do not fit: {misfits[0]}{more}")

    def restored(array: Any, leaf: Any) -> Any:
        impl = jax.random.key_impl(leaf) if _is_key(leaf) else None
        return jax.random.wrap_key_data(array, impl=impl) if impl else array

    leaves, structure = jax.tree.flatten(template)
    tree: Tree = jax.tree.unflatten(structure, map(restored, map(arrays.get, wanted), leaves))
    return tree


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays of the subtree whose names begin with `prefix`."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def _shape(arrays: Mapping[str, NDArray[Any]], name: str) -> str:
    return str(arrays[name].shape) if name in arrays else "absent"
