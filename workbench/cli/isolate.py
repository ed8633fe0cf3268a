"""Run a script in a fresh process, and say how it ended. What follows -- goes to the script."""

import argparse
import json
import sys
from pathlib import Path

from workbench.record.scripts import Script
from workbench.runs.isolation import read_script, run_script
from workbench.views import scripts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path)
    parser.add_argument("--python", metavar="PATH", help="the interpreter, 3.8 or later")
    parser.add_argument("--timeout", metavar="SECONDS", type=float)
    parser.add_argument("--repeat", metavar="N", type=int, default=1, help="for a flaky failure")
    parser.add_argument("--json", action="store_true", help="print the result and output as JSON")


def execute(options: argparse.Namespace) -> int:
    source, file = read_script(options.script)
    script = Script(
        source,
        str(file),
        is_file=True,
        arguments=options.passed_on,
        python=options.python,
        timeout=options.timeout,
        share_stdin=True,
    )
    if options.json:
        result = run_script(script, None, None, options.repeat)
        print(json.dumps(result.to_json(), indent=2))
    else:
        result = run_script(script, sys.stdout, sys.stderr, options.repeat)
        print(scripts.as_text(result, with_stderr=False), file=sys.stderr)
    return 0 if result.status == "ok" else 1
