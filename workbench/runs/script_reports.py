"""An isolated script as a bug report: a `repro.py` that stands alone, and text to paste."""

import ast
import contextlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from workbench.base.errors import WorkbenchError
from workbench.codegen.carrying import carry
from workbench.engine.devices import HostArray
from workbench.formats import disk
from workbench.graph.structure import unique
from workbench.record.failure import kind_of
from workbench.record.scripts import Script, ScriptRecord
from workbench.runs import neighbours
from workbench.runs.plain_scripts import run_plainly
from workbench.runs.reports import Report
from workbench.runs.scripts import record_script
from workbench.views.report import ScriptReproduction, script_as_markdown

# The interpreter and the loader read such variables as they start, so it has to start again.
_ENVIRONMENT = """\
import os, sys
{name} = {env}
if not {name}.items() <= os.environ.items():
    os.execve(sys.executable, [sys.executable, __file__], {{**os.environ, **{name}}})"""
_LOADING = """\
import numpy, pathlib
{name} = dict(numpy.load(pathlib.Path(__file__).with_name("data.npz")))"""
_LAUNCHER = """
import os, runpy
os.chdir({home!r})
runpy.run_path(os.path.abspath("repro.py"), run_name="__main__")
"""
_VERSIONS = """
import importlib.metadata as metadata, platform
print("python", platform.python_version())
for name in {names}:
    try:
        print(name, metadata.version(name))
    except metadata.PackageNotFoundError:
        pass
"""
_MOST_EXTRA_SECONDS = 120
# Places in files, paths, addresses, numbers, and the owners in a dotted name.
_VARYING = re.compile(r"\(\S+, line \d+\)|\S*[/\\]\S*|0x[0-9a-fA-F]+|\d+|\w+\.")


@dataclass(frozen=True)
class _Standalone:
    source: str
    arrays: Mapping[str, HostArray]
    missing: Mapping[str, str]  # the variables that it lacks, and why


def write(
    script: Script,
    record: ScriptRecord,
    boundary: str,
    folder: str | os.PathLike[str],
    steadiness: str,
) -> Report:
    program, modules = _standalone(script, record), neighbours.imported_by(script)
    with disk.explained("write", folder) as home:
        if script.is_file and (home / "repro.py").resolve() == Path(script.file).resolve():
            raise WorkbenchError("Its repro.py is the script itself. Choose another folder.")
        _write_program(program, modules, home)
        reproduced = _ending(record) == _ending(_run(script, record, home.absolute()))
        reproduction = ScriptReproduction(
            source=program.source,
            files=[*(["data.npz"] if program.arrays else []), *modules],
            missing=program.missing,
            versions=_versions(script, program.source),
            reproduced=reproduced,
            steadiness=steadiness,
        )
        markdown = script_as_markdown(record, reproduction, boundary)
        (home / "report.md").write_text(markdown, "utf-8", "backslashreplace")
    return Report(home, reproduced, markdown)


def run_alone(script: Script, record: ScriptRecord, cancel: threading.Event) -> ScriptRecord:
    """Run the `repro.py` that a report of `script` would hold, in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        _write_program(_standalone(script, record), neighbours.imported_by(script), Path(folder))
        return _run(script, record, Path(folder), cancel)


def _write_program(program: _Standalone, modules: Mapping[str, Path], home: Path) -> None:
    home.mkdir(parents=True, exist_ok=True)
    (home / "repro.py").write_text(program.source, "utf-8", "backslashreplace")
    if program.arrays:
        disk.write_npz(home / "data.npz", program.arrays)
    for name, file in modules.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(shutil.SameFileError):
            shutil.copyfile(file, home / name)


def _standalone(script: Script, record: ScriptRecord) -> _Standalone:
    words = set(re.findall(r"\w+", script.source))
    data_name = unique("data", words.union(script.variables))
    # Shrinking may have removed every use of one.
    used = {name: x for name, x in script.variables.items() if name in words}
    missing = {name: f"{record.left_behind[name]}." for name in used if name in record.left_behind}
    for name, value in used.items():
        try:
            if name not in missing:
                carry({name: value}, data_name, script.source)
        except WorkbenchError as error:
            missing[name] = str(error)
    carried = carry({k: x for k, x in used.items() if k not in missing}, data_name, script.source)
    futures, rest = _split_off_futures(script.source)
    parts = [
        futures,
        "\n".join(f"# MISSING: {name!r}. {' '.join(why.split())}" for name, why in missing.items()),
        *_settings(script, words),
        _LOADING.format(name=data_name) if carried.arrays else "",
        carried.source,
        "display = print" if _uses_display(script, words) else "",
        rest,
    ]
    source = "\n\n".join(part.strip("\n") for part in parts if part.strip())
    return _Standalone(f"{source}\n", carried.arrays, missing)


def _uses_display(script: Script, words: set[str]) -> bool:
    return script.is_cell and "display" in words and "display" not in script.variables


def _settings(script: Script, words: set[str]) -> Iterator[str]:
    if script.env:
        yield _ENVIRONMENT.format(
            name=unique("environment", words), env={str(k): str(x) for k, x in script.env.items()}
        )
    if script.arguments:
        yield f"import sys\nsys.argv[1:] = {list(script.arguments)!r}"


def _split_off_futures(source: str) -> tuple[str, str]:
    """Imports from `__future__` must stay first."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        statements = []
    futures = [x for x in statements if isinstance(x, ast.ImportFrom) and x.module == "__future__"]
    lines, end = source.split("\n"), futures[-1].end_lineno if futures else 0
    # The file is written as UTF-8, whatever the script's own first lines said.
    lines[:2] = (re.sub(r"^\s*#.*coding[:=].*", "", line) for line in lines[:2])
    return "\n".join(lines[:end]), "\n".join(lines[end:])


def _run(
    script: Script, record: ScriptRecord, home: Path, cancel: threading.Event | None = None
) -> ScriptRecord:
    """From its own folder, so that it cannot lean on files that only this one has."""
    source = _LAUNCHER.format(home=str(home))
    timeout = (script.timeout or 0) + 1
    if record.status != "timeout":
        timeout += _MOST_EXTRA_SECONDS + 10 * record.seconds
    if record.status == "crashed":
        return run_plainly(home, replace(script, timeout=timeout), cancel)
    # With the environment already set, it does not start again, and its ending can be seen.
    launcher = Script(source, str(home / "<report>"), True, python=script.python, env=script.env)
    return record_script(replace(launcher, timeout=timeout))


def _ending(record: ScriptRecord) -> tuple[str, str]:
    """An exception is known by its type, and by its words apart from paths and numbers."""
    failure, words = record.failure, ""
    if failure and record.status == "error":
        said = re.split(r" raised | exited with ", failure.message, maxsplit=1)[-1]
        words = said if " raised " not in failure.message else _VARYING.sub("", said)
    return kind_of(record.status, failure), words


def _versions(script: Script, source: str) -> str:
    """Of the interpreter that ran it, which may not be this one."""
    program = _VERSIONS.format(
        names=sorted({x.partition(".")[0] for x in neighbours.imports(source)})
    )
    probe = Script(program, "<versions>", python=script.python, env=script.env, timeout=60)
    return record_script(probe).stdout.strip()
