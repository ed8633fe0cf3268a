"""Changes of element type."""

from workbench.engine import dtypes
from workbench.engine.devices import Array
from workbench.engine.registry import composite


@composite(widens=False)
def cast(x: Array, *, to: int) -> Array:
    return x.astype(dtypes.from_onnx(to), copy=False)


@composite(widens=False)
def cast_like(x: Array, target: Array) -> Array:
    return cast(x, to=dtypes.to_onnx(target.dtype))
