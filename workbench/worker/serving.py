"""The worker's side: runs jobs, naming each layer before it starts and sending it when done."""

import contextlib
import importlib
import os
import sys
import time
import traceback
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from workbench.backends.engine import Session, Step
from workbench.engine.devices import open_device, to_host
from workbench.engine.dtypes import is_float
from workbench.engine.executor import Executor
from workbench.errors import WorkbenchError
from workbench.graph.parameters import Draw
from workbench.wording import byte_size
from workbench.worker import system, wire
from workbench.worker.budget import Key, size_of
from workbench.worker.job import Job
from workbench.worker.summary import Summary, summarize

_PACKAGE = str(Path(__file__).parents[1])


class Server:
    def __init__(self, replies: BufferedIOBase) -> None:
        self._replies = replies
        self._outputs = [os.dup(1), os.dup(2)]  # a Lambda may close or redirect the originals
        self._parameters: dict[int, Any] = {}
        self._own_modules = set(sys.modules)
        self._edit_times: dict[str, float] = {}
        self._limit: int | None = None

    def serve(self, job: Job) -> None:
        self._send("accepted")
        ending: dict[str, Any]
        try:
            known = self._parameters | dict(job.new_parameters)
            self._parameters = {token: known[token] for token in job.tokens.values()}
            del known
            self._follow_kernel(job)
            ending = {"status": self._run(job)}
        except BaseException as error:  # a Lambda's sys.exit() is its failure too
            status = "out_of_memory" if isinstance(error, MemoryError) else "error"
            ending = {"status": status, **_described(error)}
        self._note_imports()
        for output in self._outputs:
            with contextlib.suppress(OSError):
                os.write(output, wire.END_OF_OUTPUT)
        self._send("ended", **ending)

    def _send(self, event: str, **fields: Any) -> None:
        wire.write(self._replies, event=event, **fields)

    def _follow_kernel(self, job: Job) -> None:
        os.chdir(job.folder)
        os.environ.update(job.environment)
        if job.settings.python is None:
            sys.path[:] = job.import_path
        importlib.invalidate_caches()
        if any(_edit_time(name) != seen for name, seen in self._edit_times.items()):
            while self._edit_times:  # a Lambda must never run an old version of the user's code
                sys.modules.pop(self._edit_times.popitem()[0], None)
        if job.settings.device == "cpu" and job.memory_limit != self._limit:
            system.limit_allocations(job.memory_limit)  # CUDA reserves far more than it uses
            self._limit = job.memory_limit

    def _note_imports(self) -> None:
        for name in sys.modules.keys() - self._own_modules:
            self._own_modules.add(name)
            file = vars(sys.modules[name]).get("__file__") if sys.modules[name] else None
            installed = (sys.prefix, sys.base_prefix, _PACKAGE)
            if isinstance(file, str) and not file.startswith(installed) and "-packages" not in file:
                self._own_modules.remove(name)
                self._edit_times.setdefault(name, _edit_time(name))

    def _run(self, job: Job) -> str:
        settings = job.settings
        executor = Executor(
            open_device(settings.device), precision=settings.precision, functions=job.functions
        )

        def fetch(name: str) -> Any:
            if name in job.inputs:
                return job.inputs[name]
            held = self._parameters[job.tokens[name]]
            held = held.make() if isinstance(held, Draw) else held
            if settings.precision is None:
                held = executor.place(held)
            self._parameters[job.tokens[name]] = held
            return held

        watched = job.watched if settings.backward else None
        session = Session(executor, job.steps, fetch, settings.seed, watched)
        self._room = job.recording_budget
        for step in job.steps:
            self._send("started", layer=step.layer)
            self._check_size(job, step)
            start = time.perf_counter()
            values = session.forward(step)
            seconds = time.perf_counter() - start
            symptoms = set()
            for name, value in values.items():
                key: Key = (
                    ("value", name) if name in step.outputs else ("pre_activation", step.layer)
                )
                summary = self._publish(job, key, value, seconds)
                # A constant, or an integer such as an axis, is often zero for good reason.
                is_data = step.reads and (is_float(summary.dtype) or not summary.size)
                if key[0] == "value" and summary.symptom and is_data:
                    symptoms.add(summary.symptom)
            self._send("finished", layer=step.layer)
            if step.layer in settings.until or settings.until_symptoms & symptoms:
                return "stopped"
        if settings.backward:
            gradients = session.backward(
                job.objectives, lambda layer: self._send("started", layer=layer, backward=True)
            )
            for name, gradient in gradients:
                self._publish(job, ("gradient", name), gradient)
        return "ok"

    def _check_size(self, job: Job, step: Step) -> None:
        """Refuses at once parameters that would fill the memory only after seconds of drawing."""
        held = (self._parameters[job.tokens[name]] for name in step.reads if name in job.tokens)
        draws = [draw for draw in held if isinstance(draw, Draw)]
        if (size := sum(draw.nbytes for draw in draws)) > job.memory_limit:
            largest = max(draws, key=lambda draw: draw.nbytes)
            raise MemoryError(
                f'its parameters need {byte_size(size)} ("{largest.name}" is {largest.shape})'
            )

    def _publish(self, job: Job, key: Key, value: Any, seconds: float = 0.0) -> Summary:
        summary, size = summarize(value, seconds), size_of(value)
        is_output = key[0] == "value" and key[1] in job.outputs
        fits = size <= (job.recording_budget if is_output else self._room)
        payload = {}
        if key == job.only or (fits and job.only is None):
            self._room -= size
            payload["value"] = _on_host(value)
        self._send("tensor", key=key, summary=summary.to_json(), **payload)
        return summary


def _on_host(value: Any) -> Any:
    if value is None or isinstance(value, list):
        return value and [_on_host(item) for item in value]
    return to_host(value)


def _edit_time(module: str) -> float:
    with contextlib.suppress(OSError, KeyError, AttributeError):
        return os.path.getmtime(sys.modules[module].__file__ or "")
    return 0.0


def _described(error: BaseException) -> dict[str, str]:
    """The traceback starts at the user's own code, if any was running."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    explained = isinstance(error, WorkbenchError | MemoryError)
    message = str(error) if explained else traceback.format_exception_only(error)[-1].strip()
    return {"message": message[:10_000], "traceback": "".join(lines)[-100_000:]}
