"""Convolutions over [batch, height, width, channels] that stay fast inside a compiled loop."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from simple_rl.core.machine import check_memory
from simple_rl.nets.layers import Generator, parameter

Grid = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size inputs outputs"]
Padding = tuple[tuple[int, int], ...]


class Convolution(eqx.Module):
    """A side of n becomes n / stride, rounded up. It computes in its input's type."""

    weight: Kernel
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        generator: Generator,
        inputs: int,
        outputs: int,
        size: int = 3,
        stride: int = 1,
        gain: float = 1.0,
    ) -> "Convolution":
        count = size * size * inputs * outputs
        check_memory(16 * count, f"{count:,} weights, their gradients and their optimiser")
        weight = generator.standard_normal((size, size, inputs, outputs), np.float32)
        scaled = parameter(weight * gain / np.sqrt(size * size * inputs))
        return cls(scaled, parameter(np.zeros(outputs)), stride)

    def __call__(self, x: Grid) -> Grid:
        weight, size, stride = self.weight.astype(x.dtype), len(self.weight), self.stride
        before = [max(-side % stride + size - stride, 0) // 2 for side in x.shape[1:3]]
        if stride == 1:
            padding = tuple((low, size - 1 - low) for low in before)
            return correlate(x, weight, padding) + self.bias.astype(x.dtype)
        # A stride is a plain convolution of patches, with the kernel cut into patches too.
        edges = [
            (low, max(-side % stride + size + -size % stride - stride - low, 0))
            for low, side in zip(before, x.shape[1:3], strict=True)
        ]
        patches = to_patches(jnp.pad(x, [(0, 0), *edges, (0, 0)]), stride)
        kernel = jnp.moveaxis(to_patches(jnp.moveaxis(weight, -1, 0), stride), 0, -1)
        return correlate(patches, kernel, ((0, 0), (0, 0))) + self.bias.astype(x.dtype)


class TransposedConvolution(eqx.Module):
    """A transposed convolution of size 4 and stride 2, as one of size 2 that draws patches."""

    convolution: Convolution

    @classmethod
    def create(cls, generator: Generator, inputs: int, outputs: int) -> "TransposedConvolution":
        return cls(Convolution.create(generator, inputs, 4 * outputs, size=2))

    def __call__(self, x: Grid, height: int, width: int) -> Grid:
        patches = self.convolution(jnp.pad(x, [(0, 0), (1, 0), (1, 0), (0, 0)]))
        return from_patches(patches, 2, height + 1, width + 1)[:, 1:, 1:]


def to_patches(
    x: Shaped[Array, "*batch height width channels"], side: int
) -> Shaped[Array, "*batch rows columns side*side*channels"]:
    """Zeros fill the last patches."""
    *batch, height, width, channels = x.shape
    x = jnp.pad(x, [*[(0, 0)] * len(batch), (0, -height % side), (0, -width % side), (0, 0)])
    rows, columns = x.shape[-3] // side, x.shape[-2] // side
    x = x.reshape(*batch, rows, side, columns, side * channels).swapaxes(-3, -2)
    return x.reshape(*batch, rows, columns, -1)


def from_patches(
    x: Shaped[Array, "*batch rows columns patch"], side: int, height: int, width: int
) -> Shaped[Array, "*batch height width channels"]:
    *batch, rows, columns, _ = x.shape
    x = x.reshape(*batch, rows, columns, side, -1).swapaxes(-3, -2)
    return x.reshape(*batch, rows * side, columns * side, -1)[..., :height, :width, :]


def correlate(x: Grid, kernel: Kernel, padding: Padding) -> Grid:
    if len(kernel) == 1:
        return (jax.lax.collapse(x, 0, 3) @ kernel[0, 0]).reshape(*x.shape[:3], -1)
    on_cpu = jax.default_backend() == "cpu"
    return (_with_plain_gradients if on_cpu else _correlate)(x, kernel, padding)


def _correlate(x: Grid, kernel: Kernel, padding: Padding) -> Grid:
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _with_plain_gradients(x: Grid, kernel: Kernel, padding: Padding) -> Grid:
    return _correlate(x, kernel, padding)


def _forward(x: Grid, kernel: Kernel, padding: Padding) -> Any:
    return _correlate(x, kernel, padding), (x, kernel)


def _backward(padding: Padding, inputs: tuple[Grid, Kernel], slope: Grid) -> tuple[Grid, Kernel]:
    """Within a loop, XLA's CPU back end is quick for one order of the axes only, and some thirty
    times slower for those that gradients have. The barriers keep it from folding these back in.
    """
    x, kernel = inputs
    barrier: Any = jax.lax.optimization_barrier
    rest = tuple((len(kernel) - 1 - low, len(kernel) - 1 - high) for low, high in padding)
    of_x = _correlate(slope, barrier(kernel[::-1, ::-1].swapaxes(2, 3)), rest)
    turned = barrier((x.transpose(3, 1, 2, 0), slope.transpose(1, 2, 0, 3)))
    return of_x, _correlate(turned[0], turned[1], padding).transpose(1, 2, 0, 3)


_with_plain_gradients.defvjp(_forward, _backward)
