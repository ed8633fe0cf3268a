"""A run as a bug report: a script that reproduces it, and text to paste."""

import base64
import getpass
import importlib.metadata
import os
import platform
import re
import tempfile
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from workbench import memory
from workbench.backends.program import LOADING, PRINTING, Program
from workbench.engine.devices import HostArray
from workbench.formats import disk
from workbench.graph.parameters import thaw
from workbench.sources import for_workbench
from workbench.sources.script import Script as Source
from workbench.views.text import last_lines
from workbench.wording import byte_size
from workbench.worker import outside
from workbench.worker.records import Record
from workbench.worker.scripts import Script, ScriptRecord, record_script
from workbench.worker.supervision import kind_of

Expectation = Mapping[str, HostArray]  # the right outputs

_MOST_INLINE_VALUES, _MOST_INLINE_BYTES = 64, 3000
_MOST_PASTED_LINES = 300
_CHECK = """for name, array in outputs.items():
    expected = data["expected " + name]  # computed in float64
    np.testing.assert_allclose(array, expected, 0, {tolerance} * np.nanmax(np.abs(expected)))"""


@dataclass(frozen=True)
class Notes:
    """What shrinking has learnt, which a run alone does not know."""

    boundary: str = ""
    wrong: str = ""  # what is wrong with a run that did not fail
    expected: Expectation | None = None


@dataclass(frozen=True, repr=False)
class Report:
    folder: Path
    reproduced: bool  # by `repro.py`, run once in a fresh process
    markdown: str

    def __repr__(self) -> str:
        verdict = "reproduces it" if self.reproduced else "did NOT reproduce it"
        return f'Wrote report.md and repro.py to "{self.folder}". The script {verdict}.'


def write(record: Record, notes: Notes, folder: str | os.PathLike[str], gpu: str = "") -> Report:
    program = _standalone(record, notes)
    with disk.explained("write", folder) as home:
        home.mkdir(parents=True, exist_ok=True)
        files = _write_script(program, home)
        reproduced = _reproduces(record, notes, home)
        markdown = _anonymous(_markdown(record, notes, program, files, reproduced, gpu))
        (home / "report.md").write_text(markdown, "utf-8", "backslashreplace")
    return Report(home, reproduced, markdown)


def is_reproducible(record: Record, notes: Notes) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        _write_script(_standalone(record, notes), Path(folder))
        return _reproduces(record, notes, Path(folder))


def _standalone(record: Record, notes: Notes) -> Program:
    """With its arrays written out in the script, where that is short."""
    settings, network = record.settings, record.snapshot.network(record.settings.precision)
    if settings.backend == "engine":
        program = _for_engine(record)
    else:
        program = outside.program_of(network, record.snapshot, settings)
    source, arrays = program.source, dict(program.arrays)
    if notes.expected:
        source = source.replace(PRINTING, _CHECK.format(tolerance=1e-3))
        arrays |= {f"expected {name}": x for name, x in notes.expected.items()}
    if settings.env:
        source = f"import os\n\nos.environ.update({dict(settings.env)!r})\n\n{source}"
    writer = Source(network, (), ())
    written = {name: text for name, x in arrays.items() if (text := _literal(writer, x))}
    rest = {name: x for name, x in arrays.items() if name not in written}
    entries = [f"    {writer.literal(name)}: {text}," for name, text in written.items()]
    loading = "\n".join(["data = {", *entries, *['    **np.load("data.npz"),'] * bool(rest), "}"])
    if "base64." in loading:
        source = f"import base64\n{source}"
    return Program(source.replace(LOADING, loading, 1), rest)


def _literal(writer: Source, array: HostArray) -> str | None:
    dtype = writer.dtype(array.dtype)
    if array.size > 1 and np.array_equal(
        array, np.broadcast_to(array.flat[0], array.shape), array.dtype.kind == "f"
    ):
        return f"np.full({array.shape}, {writer.literal(array.flat[0].item())}, {dtype})"
    if (
        array.dtype == np.uint8
        and array.ndim == 1
        and _MOST_INLINE_VALUES < array.size <= _MOST_INLINE_BYTES
    ):
        lines = textwrap.wrap(base64.b64encode(array.tobytes()).decode(), 88)
        return "\n".join(
            [
                "np.frombuffer(base64.b64decode(",
                *(f'        "{x}"' for x in lines),
                '    ), "uint8")',
            ]
        )
    if array.size > _MOST_INLINE_VALUES or array.dtype.kind == "c":
        return None
    # The shortest digits that give the same float32 again.
    return writer.literal(
        array.astype(str).astype(float) if array.dtype == np.float32 else array
    ).replace('"float64")', f"{dtype})")


def _for_engine(record: Record) -> Program:
    settings, network = record.settings, record.snapshot.network()
    source, _ = for_workbench.write(network, None)
    arrays = {name: thaw(x) for name, x in network.params.snapshot().items()} | dict(
        record.snapshot.inputs
    )
    options: dict[str, Any] = {
        key: getattr(settings, key) for key in ("device", "training", "backward", "seed", "timeout")
    }
    options["dtype"] = settings.precision and settings.precision.name
    given = "".join(
        f", {key}={value!r}" for key, value in options.items() if value and value != "cpu"
    )
    ending = [
        LOADING,
        "net.params.update({name: data[name] for name in net.params if name in data})",
        f"run = wb.run(net, {{name: data[name] for name in net.inputs}}, check=False{given})",
        "print(run)\nassert not run.failure, run.status\noutputs = run.outputs",
        PRINTING,
    ]
    header = "" if "import numpy as np" in source else "import numpy as np\n"
    return Program(header + source + "\n" + "\n".join(ending) + "\n", arrays)


def _write_script(program: Program, home: Path) -> list[str]:
    beside = 'np.load(__file__.replace("repro.py", "data.npz"))'  # so that it runs from anywhere
    (home / "repro.py").write_text(
        program.source.replace('np.load("data.npz")', beside), "utf-8", "backslashreplace"
    )
    if program.arrays:
        disk.write_npz(home / "data.npz", program.arrays)
    return ["data.npz"] * bool(program.arrays)


def _reproduces(record: Record, notes: Notes, home: Path) -> bool:
    file, settings = (home / "repro.py").absolute(), record.settings
    timeout = (settings.timeout or 0) + (
        10 if record.status == "timeout" else 120 + 10 * record.seconds
    )
    is_engine = settings.backend == "engine"
    script = Script(
        file.read_text("utf-8"),
        str(file),
        True,
        python=None if is_engine else settings.python,
        timeout=timeout,
    )
    again: ScriptRecord = record_script(script, (None, None))
    said = again.failure.message if again.failure else ""
    if notes.expected:
        return "AssertionError" in said
    if is_engine and record.failure:
        return said.endswith(f"AssertionError: {record.status}")
    return kind_of(again.status, again.failure) == kind_of(record.status, record.failure)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _markdown(
    record: Record, notes: Notes, program: Program, files: list[str], reproduced: bool, gpu: str
) -> str:
    failure, title = record.failure, outside.TITLES.get(record.settings.backend, "Workbench")
    layer = record.snapshot.nodes.get(str(failure and failure.layer))
    ending = (failure.signal or record.status.replace("_", " ")) if failure else "unexpected result"
    place = f" in {re.sub(r'[^A-Za-z0-9]', '', layer.layer.label)}" if layer else ""
    happens = failure.message if failure else notes.wrong or "It finishes."
    expected = "A finite result that depends on the input."
    if failure or notes.expected:
        expected = "A result, or a clear exception." if failure else "The values in the script."
    steps = (
        f"Run `python repro.py`{' beside `data.npz`' * bool(files)}. Run once in a fresh process, "
        f"it {'did' if reproduced else 'did **not**'} reproduce this."
    )
    is_short = program.source.count("\n") <= _MOST_PASTED_LINES
    stderr = last_lines(failure.stderr, 40).strip() if failure else ""
    sections = {
        "What happens": _fenced("\n".join([happens, *record.notes])),
        "What was expected": expected,
        "Boundary": notes.boundary and _fenced(notes.boundary),
        "To reproduce": f"{steps}\n\n{_fenced(program.source, 'python')}" if is_short else steps,
        "stderr": stderr and _fenced(stderr),
        "Versions and hardware": _fenced(_environment(record, gpu)),
    }
    body = [f"## {heading}\n\n{text}" for heading, text in sections.items() if text]
    return "\n\n".join([f"# {title}: {ending}{place}", *body]) + "\n"


def _environment(record: Record, gpu: str) -> str:
    own = {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "onnx": importlib.metadata.version("onnx"),
    }
    facts = [f"{name} {version}" for name, version in (record.versions or own).items()]
    machine = (
        f"{platform.system()} {platform.release()}, {platform.machine()}, {psutil.cpu_count()} "
        f"cores, {byte_size(memory.total())}"
    )
    return "\n".join(filter(None, [*facts, machine, gpu]))


def _anonymous(text: str) -> str:
    text = re.sub(r"\S*[/\\](?:site|dist)-packages(?=[/\\])", "…", text)
    if len(home := str(Path.home())) > 1:
        text = text.replace(home, "~")
    text = re.sub(rf"(?<=[/\\]){re.escape(getpass.getuser())}(?=[/\\])", "user", text)
    return re.sub(
        rf"(?<![\w.\"']){re.escape(platform.node() or 'localhost')}(?![\w(])", "host", text
    )
