"""Keys, devices and the compile cache. Batches are spread over all the hosts' devices."""

import functools
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.interpreters import mlir
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, PRNGKeyArray

Tree = TypeVar("Tree")


def key_at(seed: ArrayLike, step: ArrayLike = 0) -> PRNGKeyArray:
    """Philox draws about four times as fast on a CPU as JAX's default generator."""
    return jax.random.fold_in(jax.random.key(seed, impl="philox2x32"), step)


@functools.cache
def everywhere() -> NamedSharding:
    return NamedSharding(_mesh(), PartitionSpec())


@dataclass(frozen=True)
class Devices:
    shard_weights: bool = False  # Or each device has a copy.

    def shardings(self, tree: Any) -> Any:
        """As in fully sharded data parallelism, a matrix is split along its longest even axis."""

        def of(x: Any) -> NamedSharding:
            even = [axis for axis, size in enumerate(np.shape(x)) if size % _mesh().size == 0]
            if not (self.shard_weights and even and np.ndim(x) > 1 and np.size(x)):
                return everywhere()
            axis = max(even, key=x.shape.__getitem__)
            return NamedSharding(_mesh(), PartitionSpec(*[None] * axis, "batch"))

        return jax.tree.map(of, tree)

    def placed(self, tree: Tree) -> Tree:
        """Of weights, and of all else that training changes."""
        return _put(tree, self.shardings(tree))


def replicate(tree: Tree) -> Tree:
    """But for what is placed already. Inputs that lie alike keep code from compiling twice."""
    copied = everywhere()
    return _put(tree, jax.tree.map(lambda x: x.sharding if _is_placed(x) else copied, tree))


def gathered(tree: Tree) -> Tree:
    """On the host. A device holds one whole leaf at a time."""

    def whole(x: Any) -> Any:
        is_split = _is_placed(x) and not (x.is_fully_addressable or x.is_fully_replicated)
        return jax.device_get(jax.device_put(x, everywhere()) if is_split else x)

    found: Tree = jax.tree.map(whole, tree)
    return found


def _is_placed(x: Any) -> bool:
    return isinstance(x, jax.Array) and getattr(x.sharding, "mesh", None) == _mesh()


def _put(tree: Tree, shardings: Any) -> Tree:
    def local_parts(x: Any, sharding: NamedSharding) -> Any:
        """Every host has the same array, which `device_put` would check by exchanging it."""
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        return (
            x if _is_placed(x) else jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        )

    (leaves, structure), wanted = jax.tree.flatten(tree), jax.tree.leaves(shardings)
    # Even where it has nothing to move, `device_put` takes as long as a small update.
    astray = [n for n, x in enumerate(leaves) if getattr(x, "sharding", None) != wanted[n]]
    arrays, places = ([each[n] for n in astray] for each in (leaves, wanted))
    if jax.process_count() > 1:
        arrays = list(map(local_parts, arrays, places))
    for n, x in zip(astray, jax.device_put(arrays, places), strict=True):
        leaves[n] = x
    placed: Tree = jax.tree.unflatten(structure, leaves)
    return placed


def spread(tree: Tree, axis: int = 0) -> Tree:
    """Inside a compiled function, splits each array's batch axis among the devices."""
    if _mesh().size == 1:
        return tree
    sharding = NamedSharding(_mesh(), PartitionSpec(*[None] * axis, "batch"))
    split: Tree = jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, sharding) if x.ndim > axis and x.size else x,
        tree,
    )
    return split


@functools.cache
def _mesh() -> Mesh:
    if jax.device_count() > 1:
        # JAX 0.10 cannot partition this operation, which Philox is made of. The bits are the same.
        mlir.register_lowering(
            jax.lax.mulhi_p, mlir.lower_fun(_high_product, multiple_results=False)
        )
    return Mesh(jax.devices(), ("batch",), axis_types=(AxisType.Auto,))


def _high_product(x: jax.Array, y: jax.Array) -> jax.Array:
    """The upper half of the product of two unsigned integers, by long multiplication."""
    half = 4 * x.dtype.itemsize
    mask = (1 << half) - 1
    middle = (x >> half) * (y & mask) + ((x & mask) * (y & mask) >> half)
    other = (x & mask) * (y >> half) + (middle & mask)
    return (x >> half) * (y >> half) + (middle >> half) + (other >> half)


@contextmanager
def single_precision() -> Iterator[None]:
    """All our arrays are of 32 bits, whatever the host program or its env has chosen."""
    with jax.enable_x64(False):
        yield


@contextmanager
def set_up_jax() -> Iterator[None]:
    """Keeps compiled code between runs, unless the user has set JAX up otherwise.

    The host program gets its own settings back at the end.
    """
    settings: Any = jax.config
    # We always wait for the result, and handing an action to another thread doubles its cost.
    ours: dict[str, Any] = {"jax_cpu_enable_async_dispatch": False}
    if own_cache := settings.jax_compilation_cache_dir is None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        ours["jax_compilation_cache_dir"] = str(Path(home) / "simple-rl")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        ours["jax_persistent_cache_min_compile_time_secs"] = 0
    theirs, show = {name: settings.values[name] for name in ours}, warnings.showwarning

    def change(values: dict[str, Any]) -> None:
        for name, value in values.items():
            settings.update(name, value)
        if own_cache:  # JAX looks at the folder only once.
            compilation_cache.reset_cache()

    change(ours)
    warnings.showwarning = functools.partial(_mend_or_show, show)
    try:
        yield
    finally:
        warnings.showwarning = show
        change(theirs)


def _mend_or_show(show: Any, message: Warning | str, *details: Any, **more: Any) -> None:
    """JAX warns of an entry that a kill cut short, compiles again, and never replaces it."""
    torn = re.match(r"Error reading persistent compilation cache entry for '(\w+)'", str(message))
    settings: Any = jax.config
    folder = settings.jax_compilation_cache_dir
    if torn and folder and os.access(folder, os.W_OK):
        for entry in Path(folder).glob(f"{torn[1]}-*-cache"):
            entry.unlink(missing_ok=True)
    else:
        show(message, *details, **more)
