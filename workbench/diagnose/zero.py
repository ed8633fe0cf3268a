"""Layers whose every value is zero."""

from collections.abc import Iterator

from workbench.diagnose.findings import Finding, Severity, share, span
from workbench.diagnose.trace import Spread, Trace
from workbench.engine import dtypes
from workbench.graph.structure import LayerNode
from workbench.wording import quoted
from workbench.worker.summary import Summary

_OFFSETS = ("bias", "beta", "running_mean")  # the parameters that are zero in a healthy network
_PRODUCTS = ("mul", "matmul", "gemm", "einsum", "conv", "convtranspose")
_RECTIFIERS = ("relu", "thresholdedrelu", "clip", "hardsigmoid", "hardswish")
_SELECTING = ("gather", "gatherelements", "gathernd", "slice", "split")  # may pick just padding
_UNDERFLOWING = ("exp", "sigmoid", "softplus", "softrelu", "gelu", "silu", "swish", "mish")


def _is_zero(summary: Summary) -> bool:
    return summary.zero_fraction == 1


def find(trace: Trace) -> Iterator[Finding]:
    data = [name for name in trace.float_inputs if trace.summary(name).size]
    no_data = all(_is_zero(trace.summary(name)) for name in data)
    for spread in trace.spreads(_is_zero, lambda node: _carriers(trace, node)):
        severity: Severity = "warning"
        if trace.reaches_end(spread) and _is_quantity(trace, spread):
            severity = "error"
        elif (
            trace.signal.isdisjoint(spread.values)
            or spread.first.activation not in spread.values
            or (not spread.source and trace.operation(spread.first) in _SELECTING)
        ):
            continue
        elif spread.source in data and not no_data:  # such as a recurrent network's first state
            severity = "info"
        cause, reason = _explained(trace, spread)
        summary = trace.summary(spread.values[0])
        symptom = f"{share(summary.size, summary, spread.first.name)} zero"
        yield spread.finding("zero", severity, cause, f"{symptom}, {reason}")
    for name in data if no_data else ():
        message = f'Input "{name}" is all zero, so the output owes nothing to it. Check the data.'
        yield Finding("zero", "warning", name, name, [], message)


def _is_quantity(trace: Trace, spread: Spread) -> bool:
    """Class 0, False and a perfect loss are answers, not faults."""
    if spread.first.name == trace.snapshot.loss:
        return False
    is_float = (dtypes.is_float(trace.summary(name).dtype) for name in spread.values)
    return any(is_float) or trace.operation(spread.first) == "cast"


def _carriers(trace: Trace, node: LayerNode) -> list[str]:
    """What makes the layer zero by being zero: its data, and whatever multiplies that."""
    before = trace.record.summaries.get(("pre_activation", node.name))
    if before and not _is_zero(before):
        return []
    operation, operands = node.layer.label.lower(), list(node.inputs[:1])
    if operation in _PRODUCTS or operation.endswith("normalization"):
        operands = list(node.inputs[:2])
    elif operation in ("add", "sum", "concat"):  # zero only if all are; blame one with data in it
        operands = sorted(node.inputs, key=lambda name: name not in trace.signal)
        operands *= all(_is_zero(trace.summary(name)) for name in operands)
    elif operation in ("embedding", "shape", "size") or operation.endswith("loss"):
        operands = []
    owned = trace.snapshot.analysis.owned.get(node.name, ())
    return [*filter(None, operands), *(name for name in owned if not name.endswith(_OFFSETS))]


def _explained(trace: Trace, spread: Spread) -> tuple[str | None, str]:
    node = spread.first
    if spread.source:
        also = [
            name
            for name in trace.snapshot.analysis.owned.get(node.name, ())
            if name != spread.source and _is_zero(trace.summary(name))
        ]
        others = f" and {quoted(also)} {'is' if len(also) == 1 else 'are'} zero" if also else ""
        remedy = "Initialise it with other values, such as nn.init.Xavier()."
        if spread.source in trace.snapshot.inputs:
            remedy = "Check that your data reaches that input, or try random input."
        return None, f"because {trace.title(spread.source)} is all zero{others}. {remedy}"

    operation, entering = trace.operation(node), trace.entering(node)
    if entering is None:
        return None, "because it is a constant."
    if operation in _RECTIFIERS and entering.max <= 0:
        return _rectified(trace, node, entering)
    if operation == "dropout":
        return None, "because it dropped every one. Lower its rate."
    if operation == "cast":
        return None, f"because the cast rounds values {span(entering)} to 0. Scale them up first."
    if operation in _UNDERFLOWING:
        return None, f"because {operation} underflows on values {span(entering)}. Scale them down."
    if "norm" in operation or operation == "logsoftmax":
        return None, (
            "because it normalises a single value, or equal ones "
            f"(its input has shape {entering.shape}). Check its axis and the batch size."
        )
    return None, f"though what enters it is not ({span(entering)}). Check what this layer computes."


def _rectified(trace: Trace, node: LayerNode, entering: Summary) -> tuple[str | None, str]:
    reason = f"because no value that enters its ReLU is positive ({span(entering)})"
    own = ("pre_activation", node.name) in trace.record.summaries
    maker = node if own else trace.snapshot.producers.get(node.sources[0])
    for name in _offsets(trace, maker) if maker else ():
        bias = trace.summary(name)
        if bias.max < 0 and entering.max - bias.mean >= 0:  # without it, some would pass
            return name, f'{reason}: "{name}" ({span(bias)}) pushes them below zero. Raise it.'
    return None, f"{reason}. Centre the input, use LeakyReLU, or drop the ReLU from a last layer."


def _offsets(trace: Trace, node: LayerNode) -> list[str]:
    """The parameters that a layer adds to its result."""
    owned = trace.snapshot.analysis.owned.get(node.name, ())
    added = node.inputs if node.layer.label == "Add" else node.inputs[2:3]
    constants = [name for name in added if name in trace.snapshot.parameters]
    return [*(name for name in owned if name.endswith(("bias", "beta"))), *constants]
