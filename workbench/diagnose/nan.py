"""Layers that hold NaN."""

from collections.abc import Iterator

import numpy as np

from workbench.diagnose import inf
from workbench.diagnose.findings import Finding, share, span
from workbench.diagnose.trace import Spread, Trace
from workbench.graph.structure import LayerNode

# The operations that are defined for part of the numbers only, and that part.
_DOMAINS = {
    "log": "positive values",
    "sqrt": "values of at least 0",
    "pow": "a base of at least 0, unless the power is whole",
    "asin": "values from -1 to 1",
    "acos": "values from -1 to 1",
    "atanh": "values between -1 and 1",
    "acosh": "values of at least 1",
}


def find(trace: Trace) -> Iterator[Finding]:
    overflows, masks = inf.faults_and_masks(trace)
    explained = {node.name for spread in overflows for node in spread.nodes}
    for spread in trace.spreads(lambda summary: summary.nan_count):
        if spread.source is None and spread.first.name in explained:
            continue
        cause, reason = _explained(trace, spread, masks)
        summary = trace.summary(spread.values[0])
        symptom = f"{share(summary.nan_count, summary, spread.first.name)} NaN"
        yield spread.finding("nan", trace.severity(spread), cause, f"{symptom}, {reason}")
    for name in trace.float_inputs:
        if count := (summary := trace.summary(name)).nan_count:
            message = f"{share(count, summary, name)} NaN. Check where that input comes from."
            yield Finding("nan", "warning", name, name, [], message)


def _explained(trace: Trace, spread: Spread, masks: list[Spread]) -> tuple[str | None, str]:
    node = spread.first
    if spread.source:
        count = trace.summary(spread.source).nan_count
        remedy = "Fill in missing values, and check for an uninitialised buffer (np.empty)."
        if spread.source not in trace.snapshot.inputs:
            remedy = "Load or draw it again; if it was trained, the training diverged."
        return None, f"because {trace.title(spread.source)} already holds {count:,} NaN. {remedy}"
    for mask in masks:
        if not {mask.source, *mask.values}.isdisjoint(node.sources):
            cause = _mask_behind(trace, mask)
            return cause, _closed_row(trace, node, cause)
    return _made_here(trace, node)


def _closed_row(trace: Trace, node: LayerNode, mask: str) -> str:
    values = trace.values(node.activation)
    row = (
        ""
        if values is None
        else f" (the first is {np.argwhere(np.isnan(values))[0, :-1].tolist()})"
    )
    return (
        f'because "{mask}" masks a whole row{row}, and the softmax of nothing but -inf is 0/0. '
        "Leave one position open in every row, or mask with a large finite number."
    )


def _mask_behind(trace: Trace, mask: Spread) -> str:
    """The input that chose which values to mask, as far back as there is only one candidate."""
    if mask.source and mask.source in trace.snapshot.inputs:
        return mask.source
    node = mask.first
    value = node.inputs[-1 if node.layer.label == "SequenceMask" else 0] if node.inputs else ""
    if value in trace.signal and mask.source:
        return mask.source
    return trace.input_behind(value) or node.name


def _constant_column(trace: Trace, node: LayerNode) -> tuple[str, str] | None:
    """Standardising gives NaN in just those columns of the data that never change."""
    name = trace.input_behind(node.activation)
    data, result = name and trace.values(name), trace.values(node.activation)
    if (
        not isinstance(data, np.ndarray)
        or result is None
        or data.ndim != 2
        or data.shape != result.shape
    ):
        return None
    fixed = (data == data[0]).all(axis=0)
    if not fixed.any() or fixed.all() or (np.isnan(result) != fixed).any():
        return None
    column = int(fixed.argmax())
    return str(name), (
        f'because column {column} of input "{name}" is constant (all {data[0, column]:.3g}), so '
        "dividing by its deviation is 0/0. Drop that column, or add a small number to the divisor."
    )


def _made_here(trace: Trace, node: LayerNode) -> tuple[str | None, str]:
    operation, entering = node.layer.operation, trace.entering(node)
    if entering and operation in _DOMAINS:
        return None, (
            f"because {node.layer.label} needs {_DOMAINS[operation]}, and "
            f"{trace.title(node.sources[0])} gives values {span(entering)}. Clip or shift them."
        )
    if found := _constant_column(trace, node):
        return found
    if operation in ("div", "mod") and trace.summary(node.inputs[1]).zero_fraction:
        return None, (
            f"because it divides 0 by 0: {trace.title(node.inputs[1])} holds zeros. "
            "Add a small number to the divisor."
        )
    if operation == "multiheadattention" and any(node.inputs[3:]):
        return trace.name(node.inputs[3]), _closed_row(trace, node, trace.name(node.inputs[3]))
    if operation.startswith("batchnorm"):
        variance = trace.reads(node)[-1]
        if trace.summary(variance).min < 0:
            return trace.name(variance), (
                f"because the variance {trace.title(variance)} holds negative values "
                f"({span(trace.summary(variance))}). Check that the weights were loaded in order."
            )
    if entering and not entering.size:
        return None, f"because it averages over no values (shape {entering.shape}). Give it some."
    return None, (
        f"though what enters it holds none{f' (values {span(entering)})' if entering else ''}. "
        "Look in this layer for 0/0, an overflow, or the root or logarithm of a negative number."
    )
