"""Environments that have one framework, and not this package. They are kept between test runs."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.systems import IS_WINDOWS, python_in


def python_with(config, *packages):
    from filelock import FileLock

    if "mxnet==1.9.1" in packages and IS_WINDOWS:
        pytest.skip("MXNet 1.9.1 has no wheel for Windows")
    if "numpy==1.23.5" in packages and sys.version_info >= (3, 12):
        pytest.skip("MXNet needs NumPy 1.23, which needs Python 3.11")
    home = config.cache.mkdir(packages[0].partition("=")[0])
    python = python_in(home)
    with FileLock(home / "lock"):
        if not (home / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
            (home / "ready").touch()
    return str(python)


def old_python(config):
    """Python 3.8 with NumPy, from conda-forge."""
    from filelock import FileLock

    if not shutil.which("micromamba"):
        pytest.skip("another version of Python is installed with micromamba, which is not here")
    home = config.cache.mkdir("python3.8")
    python = home / ("env/python.exe" if IS_WINDOWS else "env/bin/python")
    with FileLock(home / "lock"):
        if not (home / "ready").exists():
            command = ["micromamba", "create", "-y", "-q", "-c", "conda-forge", "-p", home / "env"]
            subprocess.run([*command, "python=3.8", "pip"], check=True)
            subprocess.run([python, "-m", "pip", "install", "numpy"], check=True)
            (home / "ready").touch()
    return str(python)


def folder_with(config, name, *packages):
    """Install only these `packages` into a folder, to put in front on the import path."""
    from filelock import FileLock

    home = config.cache.mkdir(name)
    site = home / "site-packages"  # by which name its modules count as installed
    with FileLock(home / "lock"):
        if not (home / "ready").exists() or (home / "ready").read_text() != str(packages):
            shutil.rmtree(site, ignore_errors=True)
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*command, "--target", site, *packages], check=True)
            (home / "ready").write_text(str(packages))
    return site


def python_with_torch(config, version):
    """Install this `version` of PyTorch, in an environment that borrows all else from ours.

    It comes from conda-forge, since PyPI's builds for Linux bring gigabytes of CUDA.
    """
    from filelock import FileLock

    if not shutil.which("micromamba"):
        pytest.skip("another version of PyTorch is installed with micromamba, which is not here")
    if IS_WINDOWS or sys.version_info >= (3, 14):
        pytest.skip("conda-forge has no build of so old a PyTorch for this system and Python")
    home = config.cache.mkdir(f"torch{version}")
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    with FileLock(home / "lock"):
        if not (home / "ready").exists():
            command = ["micromamba", "create", "-y", "-q", "-c", "conda-forge", "-p", home / "env"]
            wanted = python.replace("python", "python="), f"pytorch={version}=cpu_generic*"
            subprocess.run([*command, *wanted], check=True)
            (home / "ready").touch()
        borrowed = Path(__file__).parents[2], sysconfig.get_path("purelib")
        listing = home / "env" / "lib" / python / "site-packages" / "borrowed.pth"
        listing.write_text("".join(f"{folder}\n" for folder in borrowed))
    return str(home / "env" / "bin" / "python")


def install_plain_backend(site):
    """As pip would, into a folder for the import path."""
    shutil.copy(Path(__file__).with_name("plain_backend.py"), site)
    (metadata := site / "plain-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plain\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[workbench.backends]\nplain = plain_backend:BACKEND\n"
    )
    return site
