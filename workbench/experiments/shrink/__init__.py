"""`shrink`: the smallest thing that still fails in the same way, and the edge of that failure."""

import ast
import bisect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from workbench.base.errors import WorkbenchError
from workbench.base.wording import counted, listed, quoted
from workbench.engine.devices import HostArray
from workbench.experiments import progress
from workbench.experiments.shrink import networks, scripts, tapes
from workbench.experiments.shrink.cases import Case
from workbench.experiments.shrink.deadline import Deadline, OutOfTime
from workbench.experiments.shrink.failures import DivergenceTarget, Target, target_of
from workbench.experiments.shrink.search import Search
from workbench.graph.network import Network
from workbench.process.supervision import checked_timeout
from workbench.record.spec import Settings
from workbench.runs import reports
from workbench.runs.isolation import Isolation, run_script
from workbench.runs.reproduction import signature, standalone
from workbench.runs.result import Run

__all__ = ["Shrunk", "shrink"]

# The share of the budget by which each stage ends. The boundary has the rest.
_SEARCH, _STEADYING, _CONFIRMING = 0.45, 0.6, 0.75
_STEADY_CRASHES = 4  # in a row, to tell a reproduction from luck
Progress = Callable[[str], None]
_Case = TypeVar("_Case", Case, tapes.TapeCase)


@dataclass(frozen=True, repr=False)
class Shrunk:
    run: Any  # of the smallest case: a Run, or what `wb.isolate` gives
    boundary: str  # a line for each single change that was seen to cure it
    tries: int
    is_complete: bool  # or else time ran out, or it was interrupted
    network: Network | None = None
    inputs: Mapping[str, HostArray] = field(default_factory=dict)
    source: str | None = None  # of a script, or of the calls that are left of a module

    def report(self, folder: str | os.PathLike[str]) -> reports.Report:
        return self.run.report(folder)

    def __repr__(self) -> str:
        what = self.source or (f"{self.network!r}\n" if self.network else "Nothing could be cut.\n")
        ending = "" if self.is_complete else ", and stopped early"
        said = self.run.failure or next(iter(self.run.findings), "")
        parts = [f"Shrunk in {self.tries:,} tries{ending}.", what, str(said), self.boundary]
        return "\n\n".join(part.rstrip() for part in parts if part)


def shrink(
    subject: Any,
    *,
    budget: float = 60,
    cancel: threading.Event | None = None,
    on_progress: Progress | None = None,
) -> Shrunk:
    """Shrinks a failed run, a comparison, a finding, or a script or cell that was isolated.

    It takes `budget` seconds at most. After an interrupt it gives the best so far.
    """
    checked_timeout(budget or 0)
    deadline = Deadline(budget, cancel or threading.Event())
    with progress.line() as show:
        show = on_progress or show
        if isinstance(subject, Isolation):
            return _of_script(subject, deadline, show)
        target = target_of(subject, deadline)
        return _of_tape(target, show) if target.record.tape else _of_network(target, show)


class _Stages:
    """Runs each stage for as long as the budget allows it, and none after an interrupt."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline, self._was_interrupted = deadline, False

    def run(self, share: float, work: Callable[[], object]) -> bool:
        """Returns whether it came to its end."""
        self._deadline.allow(share)
        try:
            if not self._was_interrupted:
                work()
        except OutOfTime:
            return False
        except KeyboardInterrupt:
            self._was_interrupted = True
        return not self._was_interrupted


def _until_steady(search: Search[Any], passes: list[Any], target: Target, stages: _Stages) -> bool:
    """A stray access may hit nothing in a process with other memory, or hit only now and then."""
    stands_alone = partial(target.stands_alone, settings=target.settings())
    is_steady = partial(stands_alone, times=_STEADY_CRASHES)

    def search_strictly() -> None:
        if not is_steady(search.best):
            target.is_strict, history = True, search.history
            del history[bisect.bisect(history, False, 1, key=lambda x: not stands_alone(x)) :]
            search.run(passes)

    if not target.needs_confirming:
        return stages.run(_CONFIRMING, partial(search.run, passes))
    is_complete = stages.run(_SEARCH, partial(search.run, passes))
    is_complete &= stages.run(_STEADYING, search_strictly)
    if target.is_strict:
        is_complete &= stages.run(_CONFIRMING, partial(search.retreat, is_steady))
    return is_complete


def _boundary(trials: Iterable[tuple[str, str, Callable[[], bool | None]]], stages: _Stages) -> str:
    seen: dict[str, dict[bool | None, list[str]]] = {}

    def try_each() -> None:
        for has, other, judge in trials:
            seen.setdefault(has, {True: [], False: [], None: []})[judge()].append(other)

    stages.run(1, try_each)
    return "\n".join(
        f"fails with {has}{f' (and with {listed(x[True], 4)})' if x[True] else ''}; passes "
        f"with {listed(x[False], last='or')}"
        for has, x in seen.items()
        if x[False]
    )


def _of_network(target: Target, show: Progress) -> Shrunk:
    spec = target.record.spec
    if not all(hasattr(x, "dtype") for x in spec.inputs.values()):
        raise WorkbenchError("Only a network whose inputs are all tensors can be shrunk.")
    given = {x.name: np.asarray(spec.inputs[x.name], x.dtype) for x in spec.network.graph.inputs}
    first = Case(spec.network.as_network(), given)
    if spec.patches:
        record, run = target.record, Run(target.record)
        known = (name for name in record.patched if name in run)
        first = networks.fed_with(first, {name: run[name] for name in known}, target.layer)
    problems = {problem.layer for problem in first.network.problems}

    cuts = networks.Cuts(target.layer, target.recorded)
    passes = [
        cuts.after,
        cuts.before,
        cuts.each,
        networks.sizes,
        networks.arguments,
        networks.values,
    ]

    def is_sound(case: Case) -> bool:
        return {problem.layer for problem in case.network.problems} <= problems

    shrunk, best = _searched(target, first, passes, networks.neighbours, show, is_sound)
    network = Network.of_graph(best.network.graph, best.network.params.snapshot())
    return replace(shrunk, network=network)


def _of_tape(target: Target, show: Progress) -> Shrunk:
    record, tape = target.record, target.record.tape
    assert tape
    step = tape.steps.get(target.layer or "")
    if record.failure and not record.settings.backward and not (step and step.calls):
        raise WorkbenchError(
            "It fails in Python code, and not in a call to PyTorch, so its calls do not reproduce "
            f"it. Put that code in wb.isolate, and shrink the result. {record.failure}"
        )
    if not tape.steps:
        raise WorkbenchError("The model made no call to PyTorch, so there is nothing to shrink.")
    cuts = tapes.Cuts(target.layer, target.value_in)
    zeros = {
        x for (kind, x), y in record.summaries.items() if (kind, y.symptom) == ("value", "zero")
    }
    passes = [
        cuts.before,
        cuts.each,
        partial(tapes.all_ones, zeros=zeros),
        tapes.repeats,
        tapes.arguments,
        tapes.packed_sizes,
        tapes.sizes,
        tapes.single_axes,
        partial(tapes.values, zeros=zeros),
    ]
    first = tapes.TapeCase(tape, record.inputs)
    malformed = tapes.malformed(first)
    shrunk, best = _searched(
        target, first, passes, tapes.neighbours, show, lambda x: tapes.malformed(x) <= malformed
    )
    if best not in target.evidence:
        return shrunk
    return replace(shrunk, source=standalone(*target.evidence[best]).source)


def _searched(
    target: Target,
    first: _Case,
    passes: list[Any],
    neighbours: Callable[[_Case], Iterable[tuple[str, str, _Case]]],
    show: Progress,
    is_sound: Callable[[_Case], bool] = lambda _: True,
) -> tuple[Shrunk, _Case]:
    settings: Settings = target.settings()
    stages = _Stages(target.deadline)

    def judge(case: _Case, settings: Settings = settings) -> bool | None:
        try:
            return target.judge(case, settings) if is_sound(case) else None
        except WorkbenchError:
            return None

    def require_same_fault() -> None:
        if (patches := target.record.spec.patches) and not judge(first):
            raise WorkbenchError(
                "This cannot be shrunk, since it does not happen when the patched values of "
                f"{quoted(patches)} are given as data. Use run.report()."
            )
        if isinstance(target, DivergenceTarget) and not judge(first):
            raise WorkbenchError(
                "Only a difference between two ways of running one network on one input can be "
                "shrunk, and these runs differ in their layers, weights or data."
            )

    def on_try(search: Search[Any]) -> None:
        layers, values, *_ = search.best.bulk
        sizes = f"{counted(layers, 'layer')}, {counted(values, 'input value')}"
        show(f"Shrinking: {sizes}, {search.tries:,} tries")

    def trials(best: _Case) -> Iterator[tuple[str, str, Callable[[], bool | None]]]:
        yield from ((has, other, partial(judge, x)) for has, other, x in neighbours(best))
        yield from ((has, other, partial(judge, best, x)) for has, other, x in target.variations())

    stages.run(_SEARCH, require_same_fault)
    search = Search(first, lambda x: x, lambda x: judge(x) is True, target.deadline.check, on_try)
    is_complete = _until_steady(search, passes, target, stages)
    best = search.best
    stages.run(1, partial(target.complete, best))
    record, notes = target.evidence.get(best) or target.original()
    show("Finding the boundary")
    boundary = _boundary(trials(best), stages)
    run = Run(record, replace(notes, boundary=boundary), unshrunk=target.record)
    return Shrunk(run, boundary, search.tries, is_complete, inputs=best.inputs), best


def _of_script(first: Isolation, deadline: Deadline, show: Progress) -> Shrunk:
    original = first.script
    if not first.failure or first.status == "cancelled":
        raise WorkbenchError("The script did not fail, so there is nothing to shrink.")
    try:
        start = ast.unparse(ast.parse(original.source)) + "\n"
    except SyntaxError as error:
        raise WorkbenchError(
            f"The script is not valid Python ({error}). Mend that first."
        ) from None
    script = replace(original, share_stdin=False, timeout=original.timeout or 5 + 5 * first.seconds)
    results = {original.source: first}

    def result(source: str) -> Isolation:
        if source not in results:
            again = run_script(replace(script, source=source), None, None, 1, False, deadline)
            deadline.check(again.status == "cancelled")
            results[source] = again
        return results[source]

    def judge(source: str) -> bool | None:
        again = result(source)
        return again.status != "ok" and (
            signature(again.status, again.failure) == signature(first.status, first.failure) or None
        )

    def on_try(search: Search[str]) -> None:
        show(f"Shrinking: {counted(len(search.best.splitlines()), 'line')}, {search.tries:,} tries")

    stages = _Stages(deadline)
    search = Search(start, scripts.size, lambda x: judge(x) is True, deadline.check, on_try)
    is_complete = stages.run(
        _CONFIRMING, partial(search.run, [scripts.statements, scripts.literals])
    )
    trials = (
        (has, other, partial(judge, source))
        for has, other, source in scripts.neighbours(search.best)
    )
    best, boundary = search.best, _boundary(trials, stages)
    return Shrunk(results.get(best, first), boundary, search.tries, is_complete, source=best)
