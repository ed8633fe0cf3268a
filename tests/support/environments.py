"""Environments that have one framework, and not this package. They are kept between test runs."""

import subprocess
import sys

import pytest


def python_with(config, *packages):
    from filelock import FileLock

    if "numpy==1.23.5" in packages and sys.version_info >= (3, 12):
        pytest.skip("MXNet needs NumPy 1.23, which needs Python 3.11")
    home = config.cache.mkdir(packages[0].partition("=")[0])
    python = home / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    with FileLock(home / "lock"):
        if not (home / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
            (home / "ready").touch()
    return str(python)
