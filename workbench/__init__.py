"""Build neural networks, run them where a crash cannot hurt, and see every activation."""

import sys
from typing import TYPE_CHECKING, Any

from workbench import nn
from workbench.cli.magics import load_ipython_extension
from workbench.environment import devices, release_gpu
from workbench.errors import RunFailed, WorkbenchError
from workbench.experiments.comparison import compare
from workbench.experiments.samples import sample_data
from workbench.experiments.shrink import shrink
from workbench.experiments.sweeping import sweep
from workbench.experiments.training import train
from workbench.formats.files import load, save
from workbench.graph.network import Network, Sequential
from workbench.graph.values import Input
from workbench.isolation import isolate
from workbench.runs import Run, run
from workbench.sources import to_source
from workbench.torch_import import from_torch

if TYPE_CHECKING:
    from workbench.ui.bench import Workbench

__version__ = "0.1.0"
__all__ = [
    "Input",
    "Network",
    "Run",
    "RunFailed",
    "Sequential",
    "Workbench",
    "WorkbenchError",
    "compare",
    "devices",
    "from_torch",
    "isolate",
    "load",
    "nn",
    "release_gpu",
    "run",
    "sample_data",
    "save",
    "shrink",
    "sweep",
    "to_source",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "Workbench":  # on first use, since it loads Jupyter's widgets
        from workbench.ui.bench import Workbench

        return Workbench
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)
