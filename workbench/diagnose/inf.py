"""Layers that hold Inf, and the NaN that it then turns into."""

from collections.abc import Iterator

import ml_dtypes

from workbench.diagnose import scale, weights
from workbench.diagnose.findings import Finding, share, span
from workbench.diagnose.trace import Spread, Trace
from workbench.engine import dtypes

SINGULAR_AT_ZERO = {"div": 1, "reciprocal": 0, "log": 0}  # and in which of their inputs

_SUSPECT_GROWTH = 20
_TAKE_MASKS = ("softmax", "logsoftmax", "attention", "multiheadattention")
_WRITE_MASKS = ("constant", "constantofshape", "sequencemask", "log")


def faults_and_masks(trace: Trace) -> tuple[list[Spread], list[Spread]]:
    """The -inf that masks a softmax is meant, and so is a constant Inf that does no harm."""
    faults, masks = [], []
    nans = [x for x in trace.spreads(lambda summary: summary.nan_count) if x.source is None]
    for spread in trace.spreads(lambda summary: summary.inf_count):
        inside = {node.name for node in spread.nodes}
        readers = {n.name: n for value in spread.values for n in trace.readers.get(value, ())}
        exits = [node.layer.operation for name, node in readers.items() if name not in inside]
        spoiled = [nan for nan in nans if nan.first.name in inside | readers.keys()]
        written = spread.source or spread.first.layer.operation in _WRITE_MASKS
        is_constant = written and trace.signal.isdisjoint([spread.source, *spread.first.sources])
        is_mask = written and exits and set(exits) <= set(_TAKE_MASKS)
        if not trace.reaches_end(spread) and (is_mask or (is_constant and not spoiled)):
            masks.append(spread)
            continue
        for nan in spoiled:
            spread.nodes += (node for node in nan.nodes if node.name not in inside)
            spread.values += nan.values
        faults.append(spread)
    return faults, masks


def find(trace: Trace) -> Iterator[Finding]:
    faults, masks = faults_and_masks(trace)
    for spread in faults:
        summary = trace.summary(spread.values[0])
        symptom = f"{share(summary.inf_count, summary, spread.first.name)} infinite"
        cause, reason = _explained(trace, spread)
        message = f"{symptom}, {reason}"
        if spoiled := [value for value in spread.values if trace.summary(value).nan_count]:
            message += f' That becomes NaN in "{trace.name(spoiled[0])}".'
        yield spread.finding("inf", trace.severity(spread), cause, message)
    meant = {mask.source for mask in masks}
    for name in trace.float_inputs:
        is_mask = all(node.layer.operation in _TAKE_MASKS for node in trace.readers.get(name, ()))
        if (count := trace.summary(name).inf_count) and name not in meant and not is_mask:
            symptom = f"{share(count, trace.summary(name), name)} infinite"
            message = f"{symptom}. Check where that input comes from."
            yield Finding("inf", "warning", name, name, [], message)


def _explained(trace: Trace, spread: Spread) -> tuple[str | None, str]:
    node = spread.first
    if spread.source:
        count = trace.summary(spread.source).inf_count
        return None, (
            f"because {trace.title(spread.source)} already holds {count:,} Inf. "
            "Check where it comes from."
        )
    operation, entering = node.layer.operation, trace.entering(node)
    if entering is None or operation == "sequencemask":
        return None, "because it writes that value. Use a large finite number."
    at_zero = SINGULAR_AT_ZERO.get(operation)
    if at_zero is not None and (zeros := trace.summary(node.inputs[at_zero]).zero_fraction):
        operand = node.inputs[at_zero]
        action = "takes the logarithm of" if operation == "log" else "divides by"
        return operand if zeros == 1 and operand not in trace.snapshot.producers else None, (
            f"because it {action} zero, which {trace.title(operand)} holds. "
            "Add a small number to that."
        )
    dtype = trace.summary(spread.values[0]).dtype
    limit = f", whose largest is {ml_dtypes.finfo(dtype).max:.3g}" if dtypes.is_float(dtype) else ""
    found = scale.blame(
        trace, node.activation if weights.matrix(trace, node) else node.sources[0], grows=True
    )
    if found and found.cause in trace.snapshot.parameters and found.factor > _SUSPECT_GROWTH:
        return found.cause, f"since the result overflows {dtype}{limit}, because {found.words}"
    return None, (
        f"most likely because the result overflows {dtype}{limit}: what enters it is "
        f"{span(entering)}. Scale that down, or compute in a wider type."
    )
