"""Convolution and its transpose in any dimension, as matrix products over unfolded patches.

Three kernels serve both, since each is the gradient of another. Shapes: N samples, G groups,
C image channels and M grid channels per group, K kernel cells, L grid cells.
"""

import math
from collections.abc import Iterator
from typing import Any

from workbench.engine.arrays import per_channel
from workbench.engine.devices import Array, xp
from workbench.engine.registry import Ints, composite
from workbench.engine.tape import differentiable
from workbench.engine.windows import Window, paired, reach, split_padding
from workbench.errors import WorkbenchError

_CHUNK_VALUES = 1 << 22  # unfolded at a time, since patches are K times the size of the image


def _chunks(count: int, channels: int, window: Window) -> Iterator[slice]:
    per_sample = channels * math.prod(window.kernel) * math.prod(window.grid)
    step = max(1, _CHUNK_VALUES // max(1, per_sample))
    return (slice(start, start + step) for start in range(0, count, step))


def _unfolded(image: Array, window: Window, groups: int) -> Array:
    rows = image.shape[1] // groups * math.prod(window.kernel)
    return window.patches(image).reshape(len(image), groups, rows, math.prod(window.grid))


def _grouped_weight(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))  # (G, M, C·K)


def _grouped_grid(grid: Array, groups: int) -> Array:
    count, channels, *cells = grid.shape
    return grid.reshape(count, groups, channels // groups, math.prod(cells))  # (N, G, M, L)


def _weight_gradient(image: Array, grid: Array, window: Window, groups: int) -> Array:
    shape = (grid.shape[1], image.shape[1] // groups, *window.kernel)
    total = _grouped_weight(xp.zeros(shape, image.dtype), groups)
    for chunk in _chunks(len(image), image.shape[1], window):
        patches = _unfolded(image[chunk], window, groups).swapaxes(2, 3)  # (N, G, L, C·K)
        total += (_grouped_grid(grid[chunk], groups) @ patches).sum(axis=0)
    return total.reshape(shape)


@differentiable(
    lambda dy, y, image, weight, *geometry: _spread(dy, weight, *geometry),
    lambda dy, y, image, weight, *geometry: _weight_gradient(image, dy, *geometry),
)
def _correlate(image: Array, weight: Array, window: Window, groups: int) -> Array:
    grid = xp.empty((len(image), len(weight), *window.grid), image.dtype)
    filters, result = _grouped_weight(weight, groups), _grouped_grid(grid, groups)
    for chunk in _chunks(len(image), image.shape[1], window):
        xp.matmul(filters, _unfolded(image[chunk], window, groups), out=result[chunk])
    return grid


@differentiable(
    lambda dy, y, grid, weight, *geometry: _correlate(dy, weight, *geometry),
    lambda dy, y, grid, weight, *geometry: _weight_gradient(dy, grid, *geometry),
)
def _spread(grid: Array, weight: Array, window: Window, groups: int) -> Array:
    channels, cells = weight.shape[1] * groups, math.prod(window.kernel)
    image = xp.empty((len(grid), channels, *window.image), grid.dtype)
    filters = _grouped_weight(weight, groups).swapaxes(1, 2)  # (G, C·K, M)
    for chunk in _chunks(len(grid), channels, window):
        patches = filters @ _grouped_grid(grid[chunk], groups)  # (N, G, C·K, L)
        patches = patches.reshape(len(patches), channels, cells, *window.grid)
        layers = (patches[:, :, cell] for cell in range(cells))
        image[chunk] = window.overlay(layers, patches.shape[:2], grid.dtype)
    return image


def _check_channels(x: Array, weight: Array, group: int, expected: int) -> None:
    if group < 1 or weight.shape[0] % group or x.ndim != weight.ndim or x.shape[1] != expected:
        raise WorkbenchError(
            f"An input of shape {x.shape} does not fit weights of shape {weight.shape} "
            f"in {group} groups."
        )


def _with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + per_channel(bias, y.ndim)


@composite()
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **geometry: Any,
) -> Array:
    _check_channels(x, weight, group, weight.shape[1] * group)
    window = Window.over(x.shape[2:], weight.shape[2:], **geometry)
    return _with_bias(_correlate(x, weight, window, group), bias)


@composite()
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Array:
    _check_channels(x, weight, group, weight.shape[0])
    grid, kernel, rank = x.shape[2:], weight.shape[2:], x.ndim - 2
    strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    axes = zip(grid, kernel, strides, dilations, output_padding or [0] * rank, strict=True)
    uncropped = [(n - 1) * stride + reach(k, d) + extra for n, k, stride, d, extra in axes]
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * stride for n, stride in zip(grid, strides, strict=True)]
    if output_shape:
        excess = (full - size for full, size in zip(uncropped, output_shape[-rank:], strict=True))
        widths = [split_padding(n, auto_pad) if n > 0 else (0, n) for n in excess]
    else:
        widths = paired(pads, rank)
    image = tuple(max(0, full - sum(w)) for full, w in zip(uncropped, widths, strict=True))
    window = Window(image, grid, kernel, strides, dilations, tuple(widths))
    return _with_bias(_spread(x, weight, window, group), bias)


@differentiable(lambda dy, y, columns, window: window.patches(dy).reshape(columns.shape))
def _overlaid(columns: Array, window: Window) -> Array:
    layers = (columns[:, :, cell] for cell in range(columns.shape[2]))
    return window.overlay(layers, columns.shape[:2], columns.dtype)


@composite()
def col2im(x: Array, image_shape: Ints, block_shape: Ints, **geometry: Any) -> Array:
    window, cells = Window.over(image_shape, block_shape, **geometry), math.prod(block_shape)
    return _overlaid(x.reshape(x.shape[0], x.shape[1] // cells, cells, *window.grid), window)
