"""`isolate`: any code in a fresh process."""

import codecs
import contextlib
import os
import sys
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from workbench.errors import WorkbenchError
from workbench.views import scripts as view
from workbench.worker.process import Echo
from workbench.worker.scripts import Script, ScriptRecord, record_script
from workbench.worker.supervision import checked_timeout

_NOTEBOOK_BYTES = 300_000  # of each stream: a flood would freeze the browser


class Isolation(ScriptRecord):
    """How isolated code ended: `status`, `failure`, `stdout`, `stderr` and `left_behind`."""

    def __repr__(self) -> str:
        return view.as_text(self)

    def _repr_html_(self) -> str:
        return view.as_html(self)


def isolate(
    source_or_path: str | os.PathLike[str],
    python: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    *,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    variables: Mapping[str, Any] | None = None,
    stream: bool = True,
) -> Isolation:
    """Runs Python source, or a script, in a fresh process, and reports how it ended.

    `python` is another interpreter (3.8 or later; it does not need this package). `variables` are
    copied into the code's globals. Output appears as it is written, unless `stream` is False.
    """
    source, file = read_script(source_or_path)
    script = Script(
        source,
        file or "<isolated>",
        is_file=file is not None,
        arguments=[str(argument) for argument in args],
        variables=variables or {},
        python=python,
        env=env or {},
        timeout=timeout,
    )
    return run_script(script, *((sys.stdout, sys.stderr) if stream else (None, None)))


def run_script(script: Script, stdout: TextIO | None, stderr: TextIO | None) -> Isolation:
    checked_timeout(script.timeout)
    return Isolation(**vars(record_script(script, (_echo(stdout), _echo(stderr)))))


def read_script(given: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The source, and the file that it came from if there is one."""
    if isinstance(given, str):
        named_like_file = given.lower().endswith(".py") and not set(given) & set("\n#=;")
        if not named_like_file and not os.path.isfile(given):
            return given, None
    elif not isinstance(given, os.PathLike):
        raise WorkbenchError(
            f"Cannot isolate a {type(given).__name__}. Give source code or a path."
        )
    path = Path(given).expanduser().absolute()
    try:
        with tokenize.open(path) as file:
            return file.read(), str(path)
    except OSError as error:
        raise WorkbenchError(f'Cannot read "{given}": {error.strerror}. Check the path.') from None
    except (SyntaxError, UnicodeError) as error:
        raise WorkbenchError(f'Cannot read "{given}": {error}. Save it as UTF-8.') from None


def _echo(target: TextIO | None) -> Echo | None:
    if target is None:
        return None
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    room = _NOTEBOOK_BYTES if "ipykernel" in sys.modules else sys.maxsize

    def echo(chunk: bytes) -> None:
        nonlocal room
        if room <= 0:
            return
        text, room = decoder.decode(chunk[:room]), room - len(chunk)
        with contextlib.suppress(OSError, ValueError):  # a closed stream must not stall the child
            target.write(text if room > 0 else f"{text}\n[… further output is not shown …]\n")
            target.flush()

    return echo
