"""What a user gives as `patch=`, as Patches."""

from collections.abc import Mapping
from typing import Any

from workbench.base.errors import WorkbenchError
from workbench.process.interpreters import obstacle_to_code
from workbench.record.patches import LocalFunction, Patch, frozen
from workbench.record.spec import Settings
from workbench.runs.result import Run, record_of


def patches_of(
    given: Mapping[str, Any] | None, settings: Settings, isolate: bool = True
) -> dict[str, Patch]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise WorkbenchError('patch must be a dict by layer name, as in patch={"fc": 0}.')
    values = dict(given)
    for name, run in given.items():
        if isinstance(run, Run):
            later = (x.name for x in record_of(run).finished if x.module == name)
            values |= {
                x: Patch(_value_in(run, x)) for x in (name, *later) if x == name or x not in given
            }
    if not isolate:
        values = {name: LocalFunction(x) if callable(x) else x for name, x in values.items()}
    has_code = any(callable(getattr(x, "value", x)) for x in values.values())
    obstacle = obstacle_to_code(settings.python, settings.env) if has_code else None
    return {name: frozen(name, x, obstacle) for name, x in values.items()}


def _value_in(run: Run, name: str) -> Any:
    try:
        return run[name]
    except WorkbenchError as error:
        raise WorkbenchError(
            f'The run that was given as a patch has no "{name}". {error}'
        ) from None
