"""Operators that draw random numbers, always on the host so that devices agree."""

import numpy as np

from workbench.engine.devices import Array, xp
from workbench.engine.registry import composite
from workbench.errors import WorkbenchError


def _generator(random: np.random.Generator, seed: float | None) -> np.random.Generator:
    """A node's own seed picks NumPy's legacy stream, which is what ONNX's test data holds."""
    return random if seed is None else np.random.RandomState(int(seed) % 2**32)  # type: ignore[return-value]


@composite()
def dropout(
    x: Array,
    ratio: float | None = None,
    training_mode: bool = False,
    *,
    seed: int | None = None,
    random: np.random.Generator,
    output_count: int,
) -> Array:
    if not training_mode:
        return x if output_count == 1 else (x, xp.ones(x.shape, bool))
    ratio = 0.5 if ratio is None else ratio
    if not 0 <= ratio <= 1:
        raise WorkbenchError(f"The dropout ratio must be from 0 to 1, not {ratio}.")
    kept = xp.asarray(_generator(random, seed).random(x.shape) >= ratio)
    return x * (kept.astype(x.dtype) * (1 / (1 - ratio) if ratio < 1 else 0)), kept
