"""Data to run a network on: a pattern, or arrays from a file."""

import math
import os
import zipfile
from collections.abc import Callable

import numpy as np

from workbench import memory
from workbench.engine import dtypes
from workbench.engine.devices import HostArray
from workbench.errors import WorkbenchError
from workbench.formats import disk
from workbench.graph.parameters import stream
from workbench.graph.specs import Spec
from workbench.wording import byte_size

_Shape = tuple[int, ...]

PATTERNS: dict[str, Callable[[_Shape, np.random.Generator], HostArray]] = {
    "random": lambda shape, random: random.standard_normal(shape, np.float32),
    "zeros": lambda shape, random: np.zeros(shape, np.float32),
    "ones": lambda shape, random: np.ones(shape, np.float32),
    "ramp": lambda shape, random: np.arange(math.prod(shape), dtype=np.float32).reshape(shape),
}
_FREE_BATCH, _FREE_SIZE = 1, 32  # for the axes that may have any size


def patterned(spec: Spec, pattern: str, seed: int = 0) -> HostArray:
    """Random integers are all 1, the one value that suits indices, masks and lengths alike."""
    if spec.shape is None or spec.containers or spec.dtype in (None, dtypes.STRING):
        raise WorkbenchError(f'No pattern suits input "{spec.name}". Give it data of your own.')
    free = [_FREE_BATCH, *[_FREE_SIZE] * spec.rank]
    shape = tuple(n if isinstance(n, int) else free[axis] for axis, n in enumerate(spec.shape))
    if math.prod(shape) * 4 > memory.tensor_limit():
        raise WorkbenchError(
            f'Input "{spec.name}" has shape {shape}, which is past the limit of '
            f"{byte_size(memory.tensor_limit())}. Make it smaller."
        )
    if pattern == "random" and not dtypes.is_float(spec.dtype):
        pattern = "ones"
    values = PATTERNS[pattern](shape, np.random.default_rng(stream(seed, spec.name)))
    return np.asarray(values).astype(spec.dtype, copy=False)


def read(path: str | os.PathLike[str]) -> HostArray | dict[str, HostArray]:
    """The array of a `.npy` file, or those of a `.npz` file by name."""
    with disk.explained("open", path) as file:
        if file.suffix.lower() not in (".npy", ".npz"):
            raise WorkbenchError("Its name must end in .npy or .npz.")
        disk.check_readable(file, memory.tensor_limit())
        try:
            loaded = np.load(file, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return np.array(loaded)
            with loaded:
                size = sum(member.file_size for member in loaded.zip.infolist())
                if size > memory.tensor_limit():
                    raise WorkbenchError(f"It unpacks to {byte_size(size)}. Use a smaller batch.")
                return dict(loaded)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
            raise WorkbenchError(
                f"It is damaged, or holds Python objects ({error!s:.100}). "
                "Save arrays of numbers with np.save or np.savez."
            ) from None
