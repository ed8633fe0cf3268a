"""The CuPy path gives the CPU's answers. These tests need CuPy and a device for it."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.nn.cases import CASES
from tests.support.peers import assert_close, network_of, normal
from workbench import nn


@pytest.fixture(scope="module", autouse=True)
def gpu():
    failure = wb.run(nn.ReLU(), [1.0], device="gpu").failure
    if failure and 'or use device="cpu"' in failure.message:
        pytest.skip("CuPy finds no GPU here")


@pytest.mark.parametrize("case", CASES, ids=[repr(case[0]) for case in CASES])
def test_every_layer_agrees_with_the_cpu(case):
    net = network_of(case[0], *case[1])
    data = dict(zip(net.inputs, case[1], strict=True))
    options = {"backward": True, "training": True, "loss": "mse"}
    options["target"] = normal(*next(iter(net.outputs.values())))
    cpu, gpu = (wb.run(net, data, device=device, **options) for device in ("cpu", "gpu"))
    assert gpu.status == "ok", gpu.failure
    assert_close(gpu.output, cpu.output)
    for name, gradient in cpu.gradients.items():
        assert_close(gpu.gradients[name], gradient, 1e-3, name)
    assert "cupy" not in sys.modules


def test_a_lambda_gets_a_cupy_array():
    def on_device(x):
        return x * 0 + (type(x).__module__ == "cupy")

    assert wb.run(nn.Lambda(on_device), [5.0], device="gpu").output.item() == 1


def test_an_empty_tensor_launches_no_empty_kernel():
    run = wb.run(nn.LogSoftmax(), np.zeros((4, 0, 5, 2)), device="gpu", backward=True)
    assert run.output.shape == run.gradients["x"].shape == (4, 0, 5, 2)


def test_an_illegal_memory_access_costs_only_the_worker():
    def stray_write(x):
        import cupy

        source = 'extern "C" __global__ void stray(float* x) { x[1LL << 42] = 1; }'
        cupy.RawKernel(source, "stray")((1,), (1,), (x,))
        return x

    net = wb.Sequential(
        wb.Input("x", (2,)), nn.ReLU(name="before"), nn.Lambda(stray_write, name="bad")
    )
    run = wb.run(net, [1, -1], device="gpu")
    assert run.failure.layer == "bad"
    assert "illegal" in run.failure.message.lower()
    assert run["before"].tolist() == [1, 0]
    assert wb.run(nn.ReLU(), [1.0], device="gpu").status == "ok"
