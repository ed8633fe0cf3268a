"""What a finding is, and the phrases that findings share."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from workbench.base.wording import counted
from workbench.record.records import Record
from workbench.record.summary import Summary

Severity: TypeAlias = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    layer: str  # where the symptom first shows
    cause: str  # the input, parameter or layer to blame
    affected: list[str]  # the later layers that show it too
    message: str
    record: Record | None = field(default=None, repr=False, compare=False)  # for `wb.shrink`
    file: str | None = None  # of the user's own code: a path, or a cell as "Cell In[3]"
    line: int | None = None
    step: int | None = None  # of a training, counted from 1
    rank: int | None = None  # of the process, where several train together

    def __str__(self) -> str:
        return self.message

    def with_advice(self, advice: str) -> "Finding":
        return replace(self, message=f"{self.message} {advice}")

    def to_json(self) -> dict[str, Any]:
        """Return every field but the record, as plain data."""
        return {name: value for name, value in vars(self).items() if name != "record"}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the record out of a pickle, since it holds the user's weights and inputs."""
        return vars(self) | {"record": None}


def share(count: int, summary: Summary, name: str) -> str:
    """'3 of the 54 values of "up" are'."""
    if summary.size == 1:
        return f'The value of "{name}" is'
    amount = "All" if count == summary.size else f"{count:,} of the"
    return f'{amount} {counted(summary.size, "value")} of "{name}" {"is" if count == 1 else "are"}'


def span(summary: Summary) -> str:
    if summary.size and summary.nan_count + summary.inf_count == summary.size:
        words = {"NaN": summary.nan_count, "infinite": summary.inf_count}
        return f"all {' or '.join(word for word, count in words.items() if count)}"
    if summary.min == summary.max:
        return f"all {summary.min:.3g}"
    return f"from {summary.min:.3g} to {summary.max:.3g}"
