"""ResNet-18 and an encoder of MiniLM's sizes, beside PyTorch eager on the same card.

The weights are random, so nothing is downloaded. `make bench ARGS=gpu` runs it.
"""

import numpy as np
import torch

import workbench as wb
from benchmarks.timing import engine_alone, fastest
from tests.support import models

BATCH = 32


def encoder() -> torch.nn.Module:
    block = torch.nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
    return torch.nn.Sequential(
        torch.nn.Embedding(30522, 384), torch.nn.TransformerEncoder(block, 6)
    )


@torch.no_grad()
def compare(title: str, model: torch.nn.Module, x: np.ndarray, card: str, torch_card: str) -> None:
    net = wb.from_torch(model.eval(), torch.from_numpy(x))
    (name,) = net.inputs
    model, tensor = model.to(torch_card), torch.from_numpy(x).to(torch_card)
    random = np.random.default_rng(0)
    contenders = {
        "PyTorch eager": lambda: model(tensor).cpu(),
        "engine alone": engine_alone(net, {name: x}, card),
        "wb.run, recorded": lambda: wb.run(net, random.permutation(x), device=card).output,
        "engine alone, on the CPU": engine_alone(net, {name: x}),
    }
    np.testing.assert_allclose(net(x, device=card), model(tensor).cpu(), atol=1e-3)
    times = fastest(contenders, repeats=2)
    for what, taken in times.items():
        print(f"| {title} | {what} | {taken:.1f} ms | {taken / times['PyTorch eager']:.2f}× |")


def main(card: str = "gpu", torch_card: str = "cuda") -> None:
    print(wb.devices())
    torch.backends.cudnn.allow_tf32 = False  # the engine computes in full float32
    random = np.random.default_rng(0)
    images = random.standard_normal((BATCH, 3, 224, 224), np.float32)
    print(f"| Batch {BATCH} | What | Time | Against PyTorch |\n|---|---|---|---|")
    compare("ResNet-18", models.resnet18(pretrained=False), images, card, torch_card)
    compare("MiniLM", encoder(), random.integers(30522, size=(BATCH, 128)), card, torch_card)
