"""Installs Workbench into .venv and starts it, on any system. The Makefile calls this too.

    tasks.py lab [ARGUMENTS]    opens JupyterLab on the starter notebook
    tasks.py test [ARGUMENTS]   runs the tests
    tasks.py test-gpu           runs the tests that need a GPU
    tasks.py install            only installs what the tests need

It keeps to Python 3.6's syntax, so that it can tell an old Python what is wrong.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / os.environ.get("VENV", ".venv")
IS_WINDOWS = sys.platform == "win32"
PYTHON = VENV / ("Scripts/python.exe" if IS_WINDOWS else "bin/python")

_OLDEST = (3, 11)
# Installing the package builds the extensions, so it is done again when one of these changes.
_SOURCES = (
    "pyproject.toml",
    "extensions/package-lock.json",
    "extensions/canvas/*.*",
    "extensions/canvas/*/*.*",
    "extensions/jupyterlab/src/*",
)


def run(*arguments: str) -> None:
    """The environment's Python. Its failure is ours."""
    with subprocess.Popen([str(PYTHON), *arguments], cwd=str(ROOT)) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:  # which it gets too, and JupyterLab then asks what to do
                continue
    if process.returncode:
        sys.exit(process.returncode)


def make_environment() -> None:
    if sys.version_info < _OLDEST:
        example = "py -3.12 tasks.py lab" if IS_WINDOWS else "make lab PYTHON=python3.12"
        sys.exit(
            f"Workbench needs Python 3.11 or later, and {sys.executable} is Python "
            f"{sys.version.split()[0]}. Name a newer one, as in: {example}"
        )
    if VENV.exists() and any(VENV.iterdir()):
        sys.exit(f"{VENV} has no Python that works. Delete that folder, and try again.")
    try:
        subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
    except (subprocess.CalledProcessError, KeyboardInterrupt):
        shutil.rmtree(VENV, ignore_errors=True)  # half of one would be taken for a whole one
        sys.exit(f"{sys.executable} could not make a virtual environment.")


def check_environment() -> None:
    settings = VENV / "pyvenv.cfg"  # which a conda environment lacks
    text = settings.read_text("utf-8") if settings.exists() else ""
    version = re.search(r"(?m)^version\w* = (\d+)\.(\d+)", text)
    if version and (int(version[1]), int(version[2])) < _OLDEST:
        sys.exit(
            f"Workbench needs Python 3.11 or later, and {VENV} was made with Python "
            f"{version[1]}.{version[2]}. Delete that folder, and try again with a newer Python."
        )


def install(for_tests: bool = True) -> None:
    if not PYTHON.exists():
        make_environment()
    check_environment()
    stamp = VENV / (".test" if for_tests else ".lab")
    edited = max(file.stat().st_mtime for pattern in _SOURCES for file in ROOT.glob(pattern))
    if not stamp.exists() or stamp.stat().st_mtime < edited:
        print(f"Installing into {VENV}, which takes a few minutes.", flush=True)
        extras = ".[test,lint]" if for_tests else ".[lab]"
        run("-m", "pip", "install", "--quiet", "--editable", extras)
        stamp.touch()
        (VENV / ".lab").touch()


def compile_package() -> None:
    """As pip leaves an installed package, so that each new worker need not compile it again."""
    run("-m", "compileall", "-q", "workbench")


def lab(*arguments: str) -> None:
    install(for_tests=False)
    notebook = "notebooks/start.ipynb"
    run("-m", "workbench", "lab", notebook, "--", "--ServerApp.root_dir=.", *arguments)


def test(*arguments: str) -> None:
    install()
    compile_package()
    if IS_WINDOWS:  # elsewhere the Makefile gets a browser
        run("-m", "playwright", "install", "chromium")
    # Two processes share the cores, where spinning threads would only slow each other down.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    run("-m", "pytest", "-n", "2", "--dist", "loadfile", *arguments)


def test_gpu(*arguments: str) -> None:
    """The variable CUDA may name the extra, as "cuda12" or "cuda13"."""
    install()
    asking = "from workbench.engine import cuda; print(cuda.version_for_this_machine())"
    version = subprocess.check_output([str(PYTHON), "-c", asking], cwd=str(ROOT))
    extra = os.environ.get("CUDA") or f"cuda{int(version)}"
    run("-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    run("-m", "pytest", "tests/gpu", "--need-gpu", *arguments)


_TASKS = {
    "lab": lab,
    "test": test,
    "test-gpu": test_gpu,
    "install": install,
    "compile": compile_package,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in _TASKS:
        sys.exit(__doc__)
    _TASKS[sys.argv[1]](*sys.argv[2:])
