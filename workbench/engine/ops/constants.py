"""Operators that make a tensor from its description."""

import math
from typing import Any

import numpy as np

from workbench.engine import dtypes
from workbench.engine.devices import Array, HostArray
from workbench.engine.nodes import densify
from workbench.engine.registry import Ints, primitive

_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@primitive()
def constant(**attribute: Any) -> HostArray:
    ((key, value),) = attribute.items()
    if key == "sparse_value":
        return densify(value)
    return np.asarray(value, _LITERAL_TYPES.get(key.removeprefix("value_").removesuffix("s")))


@primitive()
def constant_of_shape(shape: Ints, *, value: HostArray | None = None) -> HostArray:
    return np.full(shape, np.float32(0) if value is None else value.reshape(()))


@primitive()
def range_(start: HostArray, limit: HostArray, delta: HostArray, *, stash_type: int = 1) -> Any:
    count = math.ceil((limit.item() - start.item()) / delta.item())
    return start.reshape(()) + np.arange(max(count, 0), dtype=start.dtype) * delta.reshape(())


@primitive(widens=False)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> HostArray:
    rows, columns = x.shape
    return np.eye(rows, columns, k, dtypes.from_onnx(dtype) if dtype else x.dtype)
