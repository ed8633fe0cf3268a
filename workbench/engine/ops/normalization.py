"""Normalisation."""

from collections.abc import Sequence

from workbench.engine import dtypes
from workbench.engine.arrays import axis_of, mean, per_channel
from workbench.engine.devices import Array
from workbench.engine.ops.arithmetic import sqrt
from workbench.engine.registry import composite


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """The mean, the input less that mean, and the variance."""
    centre = mean(x, axes)
    centred = x - centre
    return centre, centred, mean(centred * centred, axes)


@composite()
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    running_mean: Array,
    running_var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    def spread(values: Array) -> Array:
        return per_channel(values, x.ndim).astype(x.dtype, copy=False)

    if not training_mode:
        gain = spread(scale / sqrt(running_var + epsilon))
        return (x - spread(running_mean)) * gain + spread(bias)

    def updated(old: Array, new: Array) -> Array:
        return old * momentum + new.reshape(old.shape).astype(old.dtype) * (1 - momentum)

    centre, centred, variance = _moments(x, [axis for axis in range(x.ndim) if axis != 1])
    y = centred * (spread(scale) / sqrt(variance + epsilon)) + spread(bias)
    return y, updated(running_mean, centre), updated(running_var, variance)


@composite()
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    centre, centred, variance = _moments(x, range(axis_of(axis, x.ndim), x.ndim))
    inverse = 1 / sqrt(variance + epsilon)
    y = centred * inverse * scale
    stash = dtypes.from_onnx(stash_type)
    return y if bias is None else y + bias, centre.astype(stash), inverse.astype(stash)
