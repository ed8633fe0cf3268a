"""A training step under `wb.watch` and under `detect_anomaly`, beside a plain one."""

import contextlib
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from benchmarks import loops
from tests.support import models

Loss = Callable[[], Any]
_ROUNDS = 3


def mlp() -> tuple[Any, Loss]:
    layers = nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model, x, y = nn.Sequential(*layers), torch.randn(64, 784), torch.randint(10, (64,))
    return model, lambda: F.cross_entropy(model(x), y)


def narrow_mlp() -> tuple[Any, Loss]:
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    model, x, y = nn.Sequential(*layers), torch.randn(64, 32), torch.randint(10, (64,))
    return model, lambda: F.cross_entropy(model(x), y)


def resnet() -> tuple[Any, Loss]:
    model = models.resnet18().train().requires_grad_()
    x, y = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return model, lambda: F.cross_entropy(model(x), y)


def distilgpt2() -> tuple[Any, Loss]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50_000, (2, 64))
    return model, lambda: model(tokens, labels=tokens).loss


def milliseconds(model: Any, loss: Loss, context: Any, steps: int) -> float:
    """For each step of a whole block, so that the first looks and the last count too."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    start = time.perf_counter()
    with context():
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return 1000 * (time.perf_counter() - start) / steps


def megabytes(loop: str, way: str, environment: dict[str, str]) -> float:
    command = [sys.executable, "-m", "benchmarks.loops", loop, way]
    variables = os.environ | environment
    return float(subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL))


def print_memory() -> None:
    """With glibc told to give freed memory back at once, and then with its defaults."""
    print("| Loop | Plain | Watched | Plain, default allocator | Watched, default allocator |")
    print("|---|---|---|---|---|")
    for name, loop in loops.LOOPS.items():
        allocators = {"MALLOC_MMAP_THRESHOLD_": "65536"}, {}
        sizes = (megabytes(name, way, x) for x in allocators for way in ("plain", "watched"))
        print(f"| {loop.__doc__} | {' | '.join(f'{x:,.0f}' for x in sizes)} |", flush=True)


def main() -> None:
    print_memory()
    warnings.simplefilter("ignore")
    contexts = [contextlib.nullcontext, wb.watch, torch.autograd.detect_anomaly]
    cases = {
        "MLP 784–128–128–10, batch 64": (mlp, 1000),
        "MLP 32–64–64–10, batch 64": (narrow_mlp, 1000),
        "ResNet-18, batch 16": (resnet, 10),
        "distilgpt2, 2 × 64 tokens": (distilgpt2, 10),
    }
    print("| Model | Steps | Plain step | `wb.watch` | `detect_anomaly` |")
    print("|---|---|---|---|---|")
    for title, (make, steps) in cases.items():
        torch.manual_seed(0)
        model, loss = make()
        milliseconds(model, loss, wb.watch, 1)
        rounds = [[milliseconds(model, loss, x, steps) for x in contexts] for _ in range(_ROUNDS)]
        plain, ours, theirs = map(min, zip(*rounds, strict=True))
        ratios = f"{ours / plain:.2f}× | {theirs / plain:.2f}×"
        print(f"| {title} | {steps:,} | {plain:,.1f} ms | {ratios} |", flush=True)
