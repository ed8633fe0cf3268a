"""Activation functions that are stuck: ReLUs that never fire, and sigmoids on their flat ends."""

from collections.abc import Iterator

import numpy as np

from workbench.diagnose import scale, weights
from workbench.diagnose.findings import Finding, span
from workbench.diagnose.trace import Trace
from workbench.graph.structure import LayerNode

# A healthy network has some silent units: up to about half, when it is deep and untrained.
_MOST_DEAD, _FEWEST_SAMPLES = 0.75, 16
_MOST_KILLED, _FEWEST_SAMPLES_IF_KILLED = 0.25, 2  # where a bias is plainly the reason
_MOST_SATURATED, _MOST_SATURATED_IF_TRAINED, _EDGE = 0.7, 0.9, 0.99
_SURE = 300  # a score far past what training makes of an easy task


def find(trace: Trace) -> Iterator[Finding]:
    for node in trace.record.finished:
        if node.activation in trace.signal:
            if node.layer.operation == "relu":
                yield from _dead(trace, node)
            elif node.layer.operation in ("sigmoid", "tanh"):
                yield from _saturated(trace, node)


def _dead(trace: Trace, node: LayerNode) -> Iterator[Finding]:
    summary, maker = trace.summary(node.activation), weights.maker(trace, node)
    is_sparse = 0.55 < summary.zero_fraction < 1 and len(summary.shape) > 1
    if not is_sparse or trace.sample_count < _FEWEST_SAMPLES_IF_KILLED:
        return
    if (values := trace.values(node.activation)) is None:
        return
    axis = trace.snapshot.unit_axis(node) % values.ndim
    is_dead = ~values.any(axis=tuple(other for other in range(values.ndim) if other != axis))
    if is_dead.mean() < _MOST_KILLED:
        return
    symptom = (
        f'{is_dead.sum():,} of the {is_dead.size:,} units of "{node.name}" are zero for all '
        f"{trace.batch_size:,} samples"
    )
    firing = scale.typical(summary) / np.sqrt(1 - summary.zero_fraction)
    for name in weights.offsets(trace, maker) if maker else ():
        bias = trace.values(name)
        if bias is not None and bias.size == is_dead.size:
            killers = bias.ravel()[is_dead & (bias.ravel() < -3 * firing)]
            if killers.size >= _MOST_KILLED * is_dead.size:
                reason = (
                    f'"{name}" holds them down (to {killers.min():.3g}). Raise '
                    "it, or use LeakyReLU."
                )
                yield trace.finding(
                    "dead_units", "warning", node, name, f"{symptom}, because {reason}"
                )
                return
    if is_dead.mean() >= _MOST_DEAD and is_dead.size >= 8 and trace.sample_count >= _FEWEST_SAMPLES:
        advice = "They get no gradient. Centre the input, lower the learning rate or use LeakyReLU."
        yield trace.finding("dead_units", "warning", node, node.name, f"{symptom}. {advice}")


def _saturated(trace: Trace, node: LayerNode) -> Iterator[Finding]:
    summary, operation = trace.summary(node.activation), node.layer.operation
    centre, reach = (0.5, 0.5) if operation == "sigmoid" else (0.0, 1.0)
    # An output may well be confident. It is a fault only once rounding leaves it no slope at all.
    is_output = node.activation in trace.ends
    edge = 1 - 1e-6 if is_output else _EDGE
    from_centre = np.hypot(summary.mean - centre, summary.std) / reach
    if summary.symptom or summary.size < 4 or not from_centre**2 >= _MOST_SATURATED * edge**2:
        return
    values = trace.values(node.activation)
    share = 0 if values is None else np.mean(np.abs(values - centre) >= edge * reach)
    is_trained = weights.looks_trained(trace, weights.maker(trace, node))
    if share < (
        _MOST_SATURATED_IF_TRAINED if is_trained else _MOST_SATURATED
    ) or not trace.cuts_off(node):  # a gate may be wide open
        return
    maker, entering = weights.maker(trace, node), trace.entering(node)
    source = maker.activation if maker and node.layer.label != "RNN" else node.sources[0]
    found = scale.blame(trace, source, grows=True)
    if is_output and summary.min != summary.max and scale.typical(entering or summary) < _SURE:
        return
    reason = (
        found.words if found else f"what enters it is {span(entering or summary)}. Scale that down."
    )
    message = (
        f'{share:.0%} of the values of "{node.name}" are on the flat ends '
        f"of its {operation}, where "
        f"hardly any gradient passes, because {reason}"
    )
    yield trace.finding("saturated", "warning", node, found.cause if found else node.name, message)
