"""Matrix products."""

from workbench.engine.arrays import as_matrix
from workbench.engine.devices import Array
from workbench.engine.registry import composite


@composite()
def mat_mul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:  # one large product is much faster than a stack of small ones
        return (as_matrix(a, -1) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


@composite()
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = (a.swapaxes(0, 1) if transA else a) @ (b.swapaxes(0, 1) if transB else b)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype, copy=False)
