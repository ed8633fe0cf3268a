"""Follows a symptom through a record, so that it is reported once, where it starts."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from workbench.diagnose.findings import Finding, Severity
from workbench.engine import dtypes
from workbench.graph.specs import SMALL
from workbench.graph.structure import LayerNode
from workbench.wording import counted
from workbench.worker.records import Record
from workbench.worker.summary import Summary


@dataclass(eq=False)
class Spread:
    """The layers that show one symptom for one reason."""

    source: str | None  # the input or parameter that had it already, if the first layer did not
    nodes: list[LayerNode] = field(default_factory=list)
    values: list[str] = field(default_factory=list)

    @property
    def first(self) -> LayerNode:
        return self.nodes[0]

    def finding(self, kind: str, severity: Severity, cause: str | None, message: str) -> Finding:
        affected = [node.name for node in self.nodes[1:]]
        if affected:
            later = counted(len(affected), "later layer")
            message += f" ({later} show{'s' * (len(affected) == 1)} it too.)"
        cause = cause or self.source or self.first.name
        return Finding(kind, severity, self.first.name, cause, affected, message)


class Trace:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.snapshot = record.snapshot
        self.summary = record.summary

    def reads(self, node: LayerNode) -> list[str]:
        return [*node.sources, *self.snapshot.analysis.owned.get(node.name, ())]

    def spreads(
        self,
        shows: Callable[[Summary], object],
        carriers: Callable[[LayerNode], Iterable[str]] | None = None,
    ) -> list[Spread]:
        """`carriers` gives the values that could have passed the symptom to a layer."""
        found: list[Spread] = []
        homes: dict[str, Spread] = {}
        for node in self.record.finished:
            values = [name for name in node.outputs if name and shows(self.summary(name))]
            if not values:
                continue
            given = [name for name in (carriers or self.reads)(node) if shows(self.summary(name))]
            source = next(iter(given), None)
            if source not in homes:
                found.append(Spread(source))
            spread = homes.setdefault(source, found[-1]) if source else found[-1]
            spread.nodes.append(node)
            spread.values += values
            homes |= dict.fromkeys(values, spread)
        return found

    def reaches_end(self, spread: Spread) -> bool:
        return not self._ends.isdisjoint(spread.values)

    def severity(self, spread: Spread) -> Severity:
        return "error" if self.reaches_end(spread) else "warning"

    @cached_property
    def _ends(self) -> set[str]:
        """The outputs and the loss, or the last values of a run that did not get that far."""
        ends = {spec.name for spec in self.snapshot.graph.outputs} | {self.snapshot.loss or ""}
        if self.record.status != "ok" and self.record.finished:
            ends.update(self.record.finished[-1].outputs)
        return ends

    @cached_property
    def readers(self) -> dict[str, list[LayerNode]]:
        readers = defaultdict(list)
        for node in self.record.finished:
            for name in node.sources:
                readers[name].append(node)
        return readers

    @cached_property
    def float_inputs(self) -> list[str]:
        return [name for name in self.snapshot.inputs if self._is_float(name)]

    @cached_property
    def signal(self) -> set[str]:
        """The values that carry data, as opposed to constants, masks and shape arithmetic."""
        signal, varying = set(self.float_inputs), set(self.snapshot.inputs)
        for node in self.record.finished:
            if varying.isdisjoint(node.sources) or node.layer.label in ("Shape", "Size"):
                continue
            varying.update(node.outputs)
            if any(name in signal or self._is_weight(name) for name in self.reads(node)):
                signal.update(name for name in node.outputs if name and self._is_float(name))
        return signal

    def _is_float(self, name: str) -> bool:
        return dtypes.is_float(self.summary(name).dtype)

    def _is_weight(self, name: str) -> bool:
        held = self.snapshot.parameters.get(name)
        if held is None or not dtypes.is_float(held.dtype):
            return False
        return name in self.snapshot.analysis.parameters or held.nbytes > SMALL * 4

    def name(self, value: str) -> str:
        """The input, parameter or layer by which a user knows a value."""
        producer = self.snapshot.producers.get(value)
        return producer.name if producer else value

    def title(self, value: str) -> str:
        return f'{"input " if value in self.snapshot.inputs else ""}"{self.name(value)}"'

    def operation(self, node: LayerNode) -> str:
        """What made the layer's result, in lower case: its activation function if it has one."""
        return (getattr(node.layer, "activation", None) or node.layer.label).lower()

    def entering(self, node: LayerNode) -> Summary | None:
        """What `operation` was applied to."""
        before = self.record.summaries.get(("pre_activation", node.name))
        return before or (self.summary(node.sources[0]) if node.sources else None)
