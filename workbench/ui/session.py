"""All that a workbench holds, and the commands that its page may send. It knows no Jupyter."""

import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from workbench import memory
from workbench.environment import release_gpu
from workbench.errors import WorkbenchError
from workbench.formats import files
from workbench.graph.structure import unique
from workbench.runs import Run
from workbench.sources import to_source
from workbench.ui import feeds, forms, scene, wiring
from workbench.ui.coach import Coach, data_choices
from workbench.ui.debugger import Attempt, Mode, Options
from workbench.ui.document import Draft, History
from workbench.ui.errands import Errand
from workbench.ui.feeds import Feed
from workbench.ui.inspection import Lens, tensors_of
from workbench.ui.literals import parsed, spelled
from workbench.ui.templates import TEMPLATES
from workbench.wording import byte_size

_EDITS: dict[str, Callable[..., wiring.Change]] = {
    edit.__name__: edit
    for edit in (
        wiring.add,
        wiring.connect,
        wiring.disconnect,
        wiring.splice,
        wiring.duplicate,
        wiring.delete,
        forms.fill_in,
    )
}
_MOST_FILES = 200


class Session:
    """Every `do_` method is a command. `publish` is called after anything has changed."""

    def __init__(self, draft: Draft, path: Path | None, publish: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.history, self.path, self._saved = History(draft), path, draft.network
        self.options = Options()
        self.selection: str | None = None
        self.running: Attempt | None = None
        self.finished: Attempt | None = None  # the last one that gave a run
        self.previous: Run | None = None  # the run before the last
        self.errand: Errand | None = None
        self.coach: Coach | None = None  # of the last training
        self.is_training = False
        self.remark = ""
        self.openings = 0  # counts whole new networks, for which the view starts afresh
        self._publish, self._upload = publish, bytearray()
        self._lens: tuple[Any, Lens] | None = None

    @property
    def draft(self) -> Draft:
        return self.history.draft

    @property
    def last_run(self) -> Run | None:
        return self.finished.run if self.finished else None

    def form(self) -> dict[str, Any] | None:
        if not (part := self.draft.parts().get(self.selection or "")):
            return None
        tensors = [tensor.label for tensor in tensors_of(part, self.draft, self.last_run)]
        return forms.form_of(self.draft, part) | {"tensors": tensors}

    def status(self) -> dict[str, Any]:
        draft = self.draft
        return asdict(self.options) | {
            "isRunning": self.running is not None,
            "isTraining": self.is_training,
            "errand": self.errand and ("done" if self.errand.is_done else "busy"),
            "isStale": bool(self.finished and self.finished.draft is not draft),
            "isSaved": draft.network is self._saved,
            "canUndo": bool(self.history.past),
            "canRedo": bool(self.history.future),
            "remark": self.remark,
            "openings": self.openings,
            "path": str(self.path or ""),
            "savePath": str(self.save_path()),
            "init": spelled(draft.network.init),
            "seed": str(draft.network.seed),
            "feeds": {spec.name: draft.feed(spec.name).source for spec in draft.graph.inputs},
        }

    def save_path(self) -> Path:
        """A model from elsewhere is not overwritten unless that is asked for."""
        if self.path and self.path.suffix.lower() == ".json":
            return self.path
        folder, stem = (self.path.parent, self.path.stem) if self.path else (Path(), "network")
        taken = {file.name.removesuffix(".net.json") for file in folder.glob("*.net.json")}
        return folder / f"{unique(stem, taken)}.net.json"

    def change(self, draft: Draft, is_new: bool = False) -> None:
        with self.lock:
            self.history.record(draft)
            if is_new:
                self.do_stop()
                self.openings += 1
                self.running = self.finished = self.coach = self.errand = None
                self.is_training = False
            self._changed()

    def _changed(self) -> None:
        self.remark = ""
        if self.options.automatic and self.draft.graph.nodes:
            self.do_run(was_asked_for=False)
        self._publish()

    def do_edit(self, edit: str, **arguments: Any) -> None:
        draft, self.selection = _EDITS[edit](self.draft, **arguments)
        self.change(draft)

    def do_undo(self) -> None:
        self.history.undo()
        self._changed()

    def do_redo(self) -> None:
        self.history.redo()
        self._changed()

    def do_select(self, box: str | None) -> None:
        self.selection = box
        self._publish()

    def do_initialise(self, init: str, seed: str) -> None:
        self.change(forms.reinitialised(self.draft, parsed(init) or None, parsed(seed) or 0))

    def do_trust(self) -> None:
        self.change(forms.trusted(self.draft))

    def do_template(self, name: str) -> None:
        source, build = TEMPLATES[name]
        network, self.selection = build(), None
        self.change(Draft(network, dict.fromkeys(network.inputs, Feed(source))), is_new=True)

    def do_feed_choices(self) -> list[dict[str, str]]:
        return feeds.choices()

    def do_feed(self, names: list[str], source: str) -> None:
        self.change(self.draft.with_feeds(dict.fromkeys(names, Feed(source))))

    def do_upload(self, names: list[str], file: str, start: int, size: int, buffer: bytes) -> None:
        """One piece of a file, since a websocket message is limited to 10 MB."""
        if size > memory.tensor_limit():
            raise WorkbenchError(
                f'"{file}" is past the limit of {byte_size(memory.tensor_limit())}.'
            )
        self._upload[start:] = buffer
        if len(self._upload) == size:
            feed, self._upload = Feed(f"file:{file}", bytes(self._upload)), bytearray()
            draft = self.draft.with_feeds(dict.fromkeys(names, feed))
            for spec in draft.graph.inputs:
                if spec.name in names:
                    feed.data_for(draft.network, spec)  # refuses a bad file now, not at the run
            self.change(draft)

    def do_files(self) -> list[str]:
        suffixes = (".net.json", ".onnx", ".onnxtxt")
        found = (file for pattern in ("*", "*/*") for file in Path().glob(pattern))
        return sorted(str(file) for file in found if file.name.lower().endswith(suffixes))[
            :_MOST_FILES
        ]

    def do_open(self, path: str) -> None:
        network = files.opened(path, trust=False)
        self.path, self._saved, self.selection = Path(path), network, None
        self.change(Draft(network), is_new=True)

    def do_save(self, path: str, replacing: bool = True) -> bool:
        """Returns False, and does nothing, where it would replace another file unasked."""
        file = Path(path).expanduser()
        if not replacing and file != self.path and file.exists():
            return False
        files.save(self.draft.network, file)
        if file.suffix.lower() == ".json":
            self.path, self._saved = file, self.draft.network
        self._publish()
        return True

    def do_source(self, framework: str) -> str:
        return to_source(self.draft.network, framework)

    def do_options(self, **changes: Any) -> None:
        changes = {k: tuple(v) if isinstance(v, list) else v for k, v in changes.items()}
        self.options = replace(self.options, **changes)
        self._changed()

    def do_run(self, mode: Mode = "run", was_asked_for: bool = True) -> None:
        if self.running:
            self.running.cancel.set()
        last = self.last_run
        paused = last if last and last.status == "stopped" else None
        self.running, self.remark = Attempt(self.draft, was_asked_for), ""
        self.running.start(self.options, mode, paused, self._ended)
        self._publish()

    def _ended(self, attempt: Attempt) -> None:
        with self.lock:
            if attempt is not self.running:
                return
            self.running, self.remark = None, attempt.remark
            if attempt.run:
                self.previous, self.finished, self.errand = self.last_run, attempt, None
                if attempt.was_asked_for:
                    self.selection = scene.focus_of(attempt.run, self.selection)
            self._publish()

    def do_stop(self) -> None:
        if self.running:
            self.running.cancel.set()
        if self.errand:
            self.errand.cancel.set()
        if self.coach and self.is_training:
            self.coach.training.stop()

    def do_train(self, **options: str) -> None:
        self.do_stop()
        self.coach, self.is_training = (
            Coach(self.draft.network, self.options.device, **options),
            True,
        )
        self.coach.when_over(self._trained)
        self._publish()

    def _trained(self, coach: Coach) -> None:
        with self.lock:
            if coach is not self.coach:
                return
            self.is_training, training = False, coach.training
            weights = coach.network.params.snapshot()
            self.change(self.draft.with_graph(self.draft.graph, weights))
            if not training.failure and training.run:
                self.finished = Attempt(self.draft, False, run=training.run)
                self._publish()

    def do_pause_training(self, pause: bool) -> None:
        if self.coach:
            (self.coach.training.pause if pause else self.coach.training.resume)()

    def do_training(self) -> dict[str, Any] | None:
        return self.coach.report() if self.coach else None

    def do_training_data(self) -> list[str]:
        return data_choices()

    def do_errand(self, name: str) -> None:
        if not self.last_run:
            raise WorkbenchError("Run the network first.")
        self.do_stop()
        compared, errand = self.errand.comparison if self.errand else None, Errand(self.last_run)
        work: Any = {
            "compare": partial(errand.compare, self.previous),
            "shrink": partial(errand.shrink, compared),
            "report": errand.report,
        }
        self.errand = errand
        errand.start(work[name], self._errand_done)
        self._publish()

    def _errand_done(self, errand: Errand) -> None:
        with self.lock:
            if errand is self.errand and errand.shrunk and errand.shrunk.network:
                given = {name: Feed("data:shrunk", x) for name, x in errand.shrunk.inputs.items()}
                self.change(Draft(errand.shrunk.network, given), is_new=True)
                self.finished, self.errand = (
                    Attempt(self.draft, False, run=errand.shrunk.run),
                    errand,
                )
            self._publish()

    def do_errand_state(self) -> dict[str, Any] | None:
        return {"text": self.errand.text, "picture": self.errand.picture} if self.errand else None

    def do_why(self, box: str, index: list[int]) -> str:
        return repr(self.last_run.why(self.draft.part(box).name, index)) if self.last_run else ""

    def do_release_gpu(self) -> None:
        self.do_stop()
        release_gpu()

    def do_progress(self) -> dict[str, Any] | None:
        return self.running.progress() if self.running else None

    def do_thumbnails(self, boxes: list[str]) -> dict[str, str | None]:
        return scene.thumbnails(self.last_run, boxes) if self.last_run else {}

    def do_look(self, box: str, tensor: str, question: str, **arguments: Any) -> Any:
        key = (box, tensor, self.draft, self.finished)
        if not self._lens or self._lens[0] != key or question == "about":
            found = {
                x.label: x for x in tensors_of(self.draft.part(box), self.draft, self.last_run)
            }
            if tensor not in found:
                raise WorkbenchError(f"It has no {tensor} any more.")
            self._lens = key, Lens(found[tensor])
        lens = self._lens[1]
        if question != "edited":
            questions: Any = {
                f.__name__: f for f in (lens.about, lens.zero_shares, lens.cells, lens.value)
            }
            return questions[question](**arguments)
        self.change(lens.edited(**arguments))
        if not self.options.automatic:
            self.do_run(was_asked_for=False)
        return None
