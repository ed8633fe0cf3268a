"""ResNet-18's forward pass: the engine beside PyTorch eager, on the same cores."""

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import psutil
import torch

import workbench as wb
from tests.support import models
from workbench.backends.engine import Session, plan
from workbench.engine.executor import Executor


def medians(contenders: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """In milliseconds. They take turns, and pause so that the last one's threads stop spinning."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(3):
        for name, work in contenders.items():
            time.sleep(0.3)
            work()
            for _ in range(repeats):
                start = time.perf_counter()
                work()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(seen) for name, seen in times.items()}


def compare(net: wb.Network, model: torch.nn.Module, batch: int) -> None:
    image = np.repeat(models.photograph(), batch, axis=0)
    steps = plan(net.graph, net.analysis(), training=False)
    given = {**net.params.snapshot(), "image": image}

    def engine() -> np.ndarray:
        session = Session(Executor(), steps, given.__getitem__, 0, None)
        for step in steps:
            values = session.forward(step)
        return values["scores"]

    @torch.inference_mode()
    def pytorch() -> torch.Tensor:
        return model(torch.from_numpy(image))

    np.testing.assert_allclose(engine(), pytorch(), atol=1e-3)
    contenders = {
        "PyTorch eager": pytorch,
        "engine alone": engine,
        "wb.run, recorded, with findings": lambda: wb.run(net, image).findings,
    }
    times = medians(contenders, repeats=10 if batch == 1 else 2)
    for name, taken in times.items():
        print(f"| {batch} | {name} | {taken:.0f} ms | {taken / times['PyTorch eager']:.2f}× |")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        net = wb.load(models.export_resnet18(Path(folder, "resnet18.onnx")))
    versions = f"NumPy {np.__version__}, PyTorch {torch.__version__}"
    print(f"ResNet-18 on {psutil.cpu_count()} cores, {versions}")
    print("| Batch | What | Median | Against PyTorch |\n|---|---|---|---|")
    for batch in (1, 16):
        compare(net, models.resnet18(), batch)
