"""Checks a run against `model(x)` itself, made at the same line."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import workbench as wb

both_ways = pytest.mark.parametrize("isolate", [True, False], ids=["worker", "in process"])


@dataclass
class Truth:
    error: Exception | None = None
    outputs: list = field(default_factory=list)
    loss: float | None = None
    gradients: dict = field(default_factory=dict)


def array(tensor):
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def truth_of(model, inputs, backward=False, loss=None):
    """What PyTorch gives. It changes the model as any call does."""
    truth = Truth()
    try:
        if isinstance(inputs, dict):
            result = model(**inputs)
        else:
            result = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        outputs = [y for y in (result if isinstance(result, tuple) else [result]) if y is not None]
        truth.outputs = [array(y) for y in outputs]
        objectives = [loss(result)] if loss else outputs
        truth.loss = objectives[0].item() if loss else None
        if backward and (totals := [y.sum() for y in objectives if y.requires_grad]):
            torch.autograd.backward(totals)
    except Exception as error:
        truth.error = error
    if isinstance(model, torch.nn.Module):
        truth.gradients = {name: x.grad for name, x in model.named_parameters()}
    return truth


def assert_agrees(run, truth, backward=False):
    if truth.error:
        assert run.status == "error", f"PyTorch raises {truth.error!r}"
        assert f"{type(truth.error).__name__}: {str(truth.error)[:40]}" in run.failure.message
        return
    assert run.status == "ok", run.failure
    assert "unrecorded" not in run.layers, run.notes
    assert len(run.outputs) == len(truth.outputs)
    for found, expected in zip(run.outputs.values(), truth.outputs, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_equal(run.loss, truth.loss)
    for name, gradient in truth.gradients.items() if backward else ():
        assert (name in run.gradients) == (gradient is not None), name
        if gradient is not None:
            np.testing.assert_array_equal(run.gradients[name], array(gradient), err_msg=name)


def assert_law(model, inputs, isolate, backward=False, loss=None):
    """Gives the run. PyTorch goes second, so it also shows whatever the run has left changed."""
    if isinstance(model, torch.nn.Module):
        model.zero_grad()
    run = wb.run(model, inputs, isolate=isolate, backward=backward, loss=loss)
    assert_agrees(run, truth_of(model, inputs, backward, loss), backward)
    return run
