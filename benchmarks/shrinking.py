"""`wb.shrink` beside `polygraphy debug reduce`, on the same failures in ONNX Runtime."""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workbench as wb
from tests.support import crashes
from workbench import nn

# From a cold start, as Polygraphy's is.
_OURS = """import sys, numpy as np, workbench as wb
net = wb.load("model.onnx")
x = np.random.default_rng(0).uniform(size=net.inputs["x"]).astype("float32")
wb.save(wb.shrink(wb.run(net, x, backend="onnxruntime")).network, "ours.onnx")"""


def buried_nan() -> wb.Network:
    layers = [nn.Op(("Tanh", "Relu", "Sigmoid")[at % 3], opset=17) for at in range(28)]
    layers[17:17] = nn.Op("Neg", opset=17), nn.Op("Acosh", opset=17)
    return wb.Sequential(wb.Input("x", (4, 32)), *layers)


def timed(folder: str, *command: str) -> float:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    start = time.perf_counter()
    subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, check=True
    )
    return time.perf_counter() - start


def size_of(file: Path) -> str:
    net = wb.load(file)
    values = sum(math.prod(shape or ()) for shape in net.inputs.values())
    return f"{len(net.layers)} nodes, {values} input values"


def main() -> None:
    failures = {
        # Polygraphy cannot cut layers off the start of this one, because of the empty name.
        "A crash in 30 nodes": (crashes.empty_bias()[0], ["--no-reduce-inputs"], []),
        "A NaN in 30 nodes": (buried_nan(), [], ["--validate"]),
    }
    print("| Failure | Polygraphy | `wb.shrink`, with the boundary | Sooner |\n|---|---|---|---|")
    for title, (net, flags, checks) in failures.items():
        with tempfile.TemporaryDirectory() as folder:
            wb.save(net, Path(folder, "model.onnx"))
            check = ["polygraphy", "run", "polygraphy_debug.onnx", "--onnxrt", *checks]
            reduce = ["polygraphy", "debug", "reduce", "model.onnx", "-o", "theirs.onnx", *flags]
            theirs, ours = (
                timed(folder, *reduce, "--check", *check),
                timed(folder, sys.executable, "-c", _OURS),
            )
            sizes = [size_of(Path(folder, f"{name}.onnx")) for name in ("theirs", "ours")]
        print(
            f"| {title} | {theirs:.1f} s: {sizes[0]} | {ours:.1f} s: "
            f"{sizes[1]} | {theirs / ours:.1f}× |"
        )
