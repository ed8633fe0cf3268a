"""A run as a bug report: a script that reproduces it, and text to paste."""

import os
from dataclasses import dataclass
from pathlib import Path

from workbench.formats import disk
from workbench.record.records import Record
from workbench.runs import environment
from workbench.runs.reproduction import Notes, reproduces, standalone, write_script
from workbench.views.report import Reproduction, as_markdown


@dataclass(frozen=True, repr=False)
class Report:
    folder: Path
    reproduced: bool  # by `repro.py`, run once in a fresh process
    markdown: str

    def __repr__(self) -> str:
        verdict = "reproduces it" if self.reproduced else "did NOT reproduce it"
        return f'Wrote report.md and repro.py to "{self.folder}". The script {verdict}.'


def write(record: Record, notes: Notes, folder: str | os.PathLike[str]) -> Report:
    program = standalone(record, notes)
    settings = record.settings
    gpu = "" if settings.device == "cpu" else repr(environment.devices(settings.python))
    with disk.explained("write", folder) as home:
        home.mkdir(parents=True, exist_ok=True)
        write_script(program, home)
        reproduced = reproduces(record, notes, program, home)
        reproduction = Reproduction(
            source=program.source,
            has_data_file=bool(program.arrays),
            has_check=notes.has_check(record),
            has_expected_values=bool(notes.expected),
            reproduced=reproduced,
            steadiness=notes.steadiness,
        )
        markdown = as_markdown(record, reproduction, notes.wrong, notes.boundary, gpu)
        (home / "report.md").write_text(markdown, "utf-8", "backslashreplace")
    return Report(home, reproduced, markdown)
