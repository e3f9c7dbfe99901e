"""Keys, devices and the compile cache. Batches are spread over devices; all else is copied."""

import functools
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.interpreters import mlir
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike, PRNGKeyArray

Tree = TypeVar("Tree")


def key_at(seed: ArrayLike, step: ArrayLike = 0) -> PRNGKeyArray:
    """Philox draws about four times as fast on a CPU as JAX's default generator."""
    return jax.random.fold_in(jax.random.key(seed, impl="philox2x32"), step)


def everywhere() -> NamedSharding:
    return NamedSharding(_mesh(), PartitionSpec())


def replicate(tree: Tree) -> Tree:
    """Inputs that always lie in the same place keep a function from compiling twice."""
    placed: Tree = jax.device_put(tree, everywhere())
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
    if jax.local_device_count() > 1:
        # JAX 0.10 cannot partition this operation, which Philox is made of. The bits are the same.
        mlir.register_lowering(
            jax.lax.mulhi_p, mlir.lower_fun(_high_product, multiple_results=False)
        )
    return Mesh(jax.local_devices(), ("batch",), axis_types=(AxisType.Auto,))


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
