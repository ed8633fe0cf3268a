"""Recurrent and attention layers. Their gates are not recorded, so their parameters are judged."""

import math
from collections.abc import Iterator

from workbench.diagnose import scale, weights
from workbench.diagnose.findings import Finding, span
from workbench.diagnose.trace import Trace
from workbench.graph.structure import LayerNode

_LABELS = ("RNN", "GRU", "LSTM", "MultiHeadAttention")
_STUCK = 25  # the typical size of what enters a gate, past which it is only ever open or shut


def find(trace: Trace) -> Iterator[Finding]:
    for node in trace.record.finished:
        owned = trace.snapshot.analysis.owned.get(node.name)
        if node.layer.label in _LABELS and owned and node.layer.operation != "relu":
            yield from _judged(trace, node, owned)


def _judged(trace: Trace, node: LayerNode, owned: list[str]) -> Iterator[Finding]:
    def push(name: str) -> float:
        summary = trace.summary(name)
        return scale.typical(summary) * math.sqrt(math.prod(summary.shape[1:]))

    gating = [name for name in owned if not name.rpartition(".")[2].startswith(("value", "out"))]
    stuck = f'The gates of "{node.name}" are stuck open or shut'
    if node.layer.label == "MultiHeadAttention":
        stuck = f'Each position in "{node.name}" attends to just one other'
    is_loud = scale.typical(trace.summary(node.sources[0])) > 2 * _STUCK
    if push(worst := max(gating, key=push)) > _STUCK:
        reason = f'"{worst}" is so large ({span(trace.summary(worst))}). Rescale or redraw it.'
        yield trace.finding("saturated", "warning", node, worst, f"{stuck}, because {reason}")
    elif is_loud and (found := scale.blame(trace, node.sources[0], grows=True)):
        kind = "exploding" if found.cause in trace.snapshot.inputs else "saturated"
        yield trace.finding(kind, "warning", node, found.cause, f"{stuck}, because {found.words}")
    for name in weights.factors(trace, node):
        if weights.filling(trace, name) == 0:
            message = f'"{name}" is all zero, so "{node.name}" ignores what that weighs. Redraw it.'
            yield trace.finding("constant", "warning", node, name, message)
