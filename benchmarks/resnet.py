"""ResNet-18's forward pass: the engine beside PyTorch eager, on the same cores."""

import tempfile
from pathlib import Path

import numpy as np
import psutil
import torch

import workbench as wb
from benchmarks.timing import engine_alone, medians
from tests.support import models


def compare(net: wb.Network, model: torch.nn.Module, batch: int) -> None:
    image = np.repeat(models.photograph(), batch, axis=0)
    engine = engine_alone(net, {"image": image})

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
