"""The kernel's side: sends a snapshot to a worker, and makes a Record of what comes back."""

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from workbench import memory
from workbench.backends.engine import Step, plan
from workbench.engine.nodes import function_table
from workbench.wording import byte_size
from workbench.worker import pool, stacks, wire
from workbench.worker.budget import Key, Tensors
from workbench.worker.capture import Capture
from workbench.worker.job import Job
from workbench.worker.records import Record, Settings
from workbench.worker.snapshot import Snapshot
from workbench.worker.summary import Summary
from workbench.worker.supervision import MEMORY_REMEDY, Ending, Failure, supervise

_FLOOD_BYTES = 500_000


def record(
    snapshot: Snapshot,
    settings: Settings,
    cancel: threading.Event | None = None,
    only: Key | None = None,
    on_layer: Callable[[str], None] | None = None,
) -> Record:
    start = time.perf_counter()
    steps = plan(snapshot.graph, snapshot.analysis, settings.training)
    worker = pool.borrow(settings)
    while True:
        was_waiting, worker = worker is not None, worker or pool.start(settings)
        log = _Log(snapshot, steps, worker.child.stderr, on_layer)
        worker.child.send(_job(worker, snapshot, settings, steps, only))
        ending = supervise(worker.child, log.note, settings.timeout, cancel)
        died_waiting = was_waiting and not log.accepted and ending and ending.status == "crashed"
        if not died_waiting:
            break
        worker = None

    child = worker.child
    if ending is None:
        child.settle()
    stdout, stderr = child.stdout.take(), child.stderr.take()
    ending = ending or log.announced
    assert ending is not None
    failure = None if ending.status in ("ok", "stopped") else log.failure(ending, stderr)
    # After a CUDA error only a new process is sure to work, and after a MemoryError a lean one.
    if failure and not (ending.status == "error" and settings.device == "cpu"):
        child.close()
    if log.accepted:
        pool.give_back(worker if child.exit_code() is None else None, settings)

    tensors = Tensors()
    tensors.keep(log.tensors)
    return Record(
        snapshot,
        settings,
        ending.status,
        failure,
        [snapshot.nodes[name] for name in log.finished],
        log.summaries,
        tensors,
        time.perf_counter() - start,
        stdout,
        stderr,
        [*snapshot.notes, *log.floods()],
    )


def _job(
    worker: pool.Worker,
    snapshot: Snapshot,
    settings: Settings,
    steps: Sequence[Step],
    only: Key | None,
) -> Job:
    held = {id(value): value for value in snapshot.parameters.values()}
    new = {token: value for token, value in held.items() if token not in worker.held}
    worker.held = held
    fixed = {name for name, (p, _) in snapshot.analysis.parameters.items() if not p.trainable}
    outputs = [spec.name for spec in snapshot.graph.outputs]
    return Job(
        settings=settings,
        steps=steps,
        functions=function_table(snapshot.graph.functions),
        inputs=snapshot.inputs,
        tokens={name: id(value) for name, value in snapshot.parameters.items()},
        new_parameters=new,
        watched=[name for name in (*snapshot.inputs, *snapshot.parameters) if name not in fixed],
        objectives=[snapshot.loss] if snapshot.loss else outputs,
        outputs=frozenset(outputs),
        only=only,
        folder=os.getcwd(),
        import_path=sys.path,
        environment={**os.environ, "MPLBACKEND": "agg", **settings.env},
        recording_budget=memory.recording_budget(),
        memory_limit=memory.worker_limit(),
    )


class _Log:
    """Follows the worker's replies."""

    def __init__(
        self,
        snapshot: Snapshot,
        steps: Sequence[Step],
        stderr: Capture,
        on_layer: Callable[[str], None] | None,
    ) -> None:
        self.accepted = False
        self.announced: Ending | None = None
        self.finished: list[str] = []
        self.summaries: dict[Key, Summary] = {}
        self.tensors: dict[Key, Any] = {}
        self._snapshot, self._stderr, self._on_layer = snapshot, stderr, on_layer
        self._refusals = {step.refusal for step in steps}
        self._layer: str | None = None
        self._backward = False
        self._written: Counter[str | None] = Counter()
        self._written_in_all = 0

    def note(self, reply: wire.Reply) -> bool:
        """Returns whether the run has ended."""
        match reply["event"]:
            case "accepted":
                self.accepted = True
            case "started":
                self._layer, self._backward = reply["layer"], "backward" in reply
                if self._on_layer:
                    self._on_layer(reply["layer"])
            case "tensor":
                key = tuple(reply["key"])
                self.summaries[key] = Summary.from_json(reply["summary"])
                if "value" in reply:
                    self.tensors[key] = reply["value"]
            case "finished":
                self.finished.append(reply["layer"])
                self._count_stderr()
            case "ended":
                self.announced = _announced(reply)
        return self.announced is not None

    def _count_stderr(self) -> None:
        size = self._stderr.total
        self._written[self._layer] += size - self._written_in_all
        self._written_in_all = size

    def floods(self) -> list[str]:
        return [
            f'Layer "{layer}" wrote about {byte_size(size)} to stderr. Its start and end are kept.'
            for layer, size in self._written.items()
            if size > _FLOOD_BYTES
        ]

    def failure(self, ending: Ending, stderr: str) -> Failure:
        layer = self._snapshot.nodes[self._layer].layer if self._layer is not None else None
        subject = (
            layer.title()
            if layer
            else "The worker"
            if self.accepted
            else "While starting, the worker"
        )
        message = (
            f"{subject}{', in the backward pass,' if self._backward else ''} {ending.predicate}"
        )
        reason = ending.predicate.removeprefix("failed. ")
        if reason in self._refusals or (ending.status == "error" and layer is None):
            message = reason
        if not self.accepted and stderr.strip():
            message += f" It last wrote: {stderr.strip().splitlines()[-1]}"
        code = getattr(getattr(layer, "function", None), "__code__", None)
        return Failure(
            message,
            self._layer,
            stacks.last_line_in(ending.traceback, code.co_filename) if code else None,
            ending.signal,
            stacks.with_source(ending.traceback, {}),
            stderr,
            ending.exit_code,
        )


def _announced(reply: wire.Reply) -> Ending:
    reason = reply.get("message", "")
    predicate = f"failed. {reason}"
    if reply["status"] == "out_of_memory":
        limit = f"A worker may use {byte_size(memory.worker_limit())}."
        predicate = f"ran out of memory{reason and ': '}{reason}. {limit} {MEMORY_REMEDY}"
    return Ending(reply["status"], predicate, reply.get("traceback", ""))


def replay(original: Record, key: Key | None) -> dict[Key, Any]:
    """Recomputes one tensor, or all that fit the budget. Those that come out different are left
    out: a Lambda may be random, or depend on a variable that has changed."""
    last = original.finished[-1].name
    if key and key[0] != "gradient":
        last = original.snapshot.producers[key[1]].name if key[0] == "value" else key[1]
    backward = bool(key and key[0] == "gradient")
    until = frozenset(() if backward else [last])
    settings = replace(original.settings, backward=backward, until=until)
    again = record(original.snapshot, settings, only=key)
    tensors = {
        name: value
        for name, value in again.tensors.kept.items()
        if name in original.summaries and original.summaries[name].matches(again.summaries[name])
    }
    del again
    original.tensors.keep(tensors)
    return tensors
