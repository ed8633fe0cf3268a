"""Findings: one rule in each file, and the trace from a symptom back to its cause."""

from workbench.diagnose import empty, exploding, inf, nan, zero
from workbench.diagnose.findings import SEVERITIES, Finding
from workbench.diagnose.trace import Trace
from workbench.worker.records import Record

__all__ = ["Finding", "diagnose"]

_RULES = (nan.find, inf.find, zero.find, empty.find, exploding.find)


def diagnose(record: Record) -> list[Finding]:
    """Worst first, and then in the order the layers ran. One cause gives one finding."""
    trace = Trace(record)
    position = {node.name: index for index, node in enumerate(record.finished)}
    found = sorted(
        (finding for rule in _RULES for finding in rule(trace)),
        key=lambda f: (SEVERITIES.index(f.severity), position.get(f.layer, len(position))),
    )
    by_cause: dict[str, Finding] = {}
    for finding in found:
        by_cause.setdefault(finding.cause, finding)
    return list(by_cause.values())
