"""`save` and `load`. A file's suffix picks its format."""

import os
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.formats import disk, net_json, onnx_import
from workbench.graph.network import Network


def load(path: str | os.PathLike[str], *, trust: bool = False) -> Network:
    """Opens a `.net.json` or `.onnx` file. What is wrong with the network is in its `problems`.

    The Lambda layers of a file hold Python source, which runs only with `trust=True`.
    """
    with disk.explained("open", path) as file:
        if _suffix(file) == ".json":
            return net_json.read(file, trust is True)
        return onnx_import.read(file)


def save(net: Network, path: str | os.PathLike[str]) -> None:
    """Writes a `.net.json` file, with its weights beside it. A failed save changes nothing."""
    if not isinstance(net, Network):
        raise WorkbenchError(f"Cannot save a {type(net).__name__}. Use wb.save(network, path).")
    with disk.explained("save", path) as file:
        _suffix(file)
        net_json.write(net, file)


def _suffix(file: Path) -> str:
    if file.suffix.lower() not in (".json", ".onnx"):
        raise WorkbenchError("Its name must end in .net.json or .onnx.")
    return file.suffix.lower()
