"""Runs of PyTorch modules, checked against PyTorch itself."""

import numpy as np
import torch

import workbench as wb


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ran(model, inputs, **options):
    """A run that finished."""
    run = wb.run(model, inputs, **options)
    assert run.status == "ok", run.failure
    return run


def assert_gradients(run, model, loss):
    model.zero_grad()
    loss.backward()
    for name, parameter in model.named_parameters():
        expected = parameter.grad.float()
        np.testing.assert_allclose(run.gradients[name], expected, 1e-5, 1e-6, err_msg=name)


def assert_as_in_pytorch(model, x):
    """Its output, and the gradients of that output's sum. Gives the run."""
    run = ran(model, x, backward=True)
    assert not any("Layer by layer" in note for note in run.notes), run.notes
    leaf = x.detach().clone().requires_grad_()
    y = model(leaf.clone())
    np.testing.assert_allclose(run.output, y.detach().float(), 1e-5, 1e-6)
    assert_gradients(
        run, model if isinstance(model, torch.nn.Module) else torch.nn.Module(), y.sum()
    )
    (name,) = run.inputs
    np.testing.assert_allclose(run.gradients[name], leaf.grad.float(), 1e-5, 1e-6)
    return run
