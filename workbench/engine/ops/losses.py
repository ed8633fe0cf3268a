"""Classification losses."""

from typing import Any

from workbench.engine.arrays import checked_indices
from workbench.engine.devices import Array, xp
from workbench.engine.ops.activations import log_softmax
from workbench.engine.ops.indexing import gather_elements
from workbench.engine.ops.logic import where
from workbench.engine.registry import composite


@composite()
def negative_log_likelihood_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    counts = xp.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    classes = checked_indices(xp.where(counts, target, 0), x.shape[1])
    weights = counts.astype(x.dtype) if weight is None else where(counts, weight[classes], 0)
    losses = -where(counts, gather_elements(x, classes[:, None], axis=1)[:, 0], 0) * weights
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / weights.sum()


@composite()
def softmax_cross_entropy_loss(
    scores: Array, labels: Array, weights: Array | None = None, **options: Any
) -> tuple[Array, Array]:
    logarithms = log_softmax(scores, axis=1)
    return negative_log_likelihood_loss(logarithms, labels, weights, **options), logarithms
