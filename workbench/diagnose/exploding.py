"""Values too large to be data."""

from collections.abc import Iterator

from workbench.diagnose.findings import Finding, span
from workbench.diagnose.trace import Trace

_HUGE = 1e10


def find(trace: Trace) -> Iterator[Finding]:
    for name in trace.float_inputs:
        summary = trace.summary(name)
        is_mask = summary.max == 0  # 0 where open, and the lowest float where masked
        if max(summary.max, -summary.min) > _HUGE and not is_mask:
            message = (
                f'Input "{name}" holds huge values ({span(summary)}), as an uninitialised buffer '
                "(np.empty) does. Fill it, or scale the data down."
            )
            yield Finding("exploding", "warning", name, name, [], message)
