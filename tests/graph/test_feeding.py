"""The kinds of array that a Network takes as data."""

import numpy as np
import pytest
import torch

import workbench as wb
from workbench import nn

NET = wb.Sequential(wb.Input("x", (None, 2)), nn.ReLU(name="relu"))
VALUES = torch.tensor([[1.5, -2.0]])
MASKED = np.ma.masked_equal([[1.0, -999.0]], -999)


@pytest.mark.parametrize(
    "tensor",
    [
        VALUES.bfloat16(),
        VALUES.to(torch.float8_e4m3fn),
        torch.nn.Parameter(VALUES),
        VALUES.to_sparse(),
    ],
    ids=["bfloat16", "float8", "with a gradient", "sparse"],
)
def test_any_tensor_of_pytorchs_is_data(tensor):
    assert wb.run(NET, tensor).output.tolist() == [[1.5, 0]]


@pytest.mark.parametrize(
    "use",
    [
        lambda: wb.run(NET, MASKED),
        lambda: wb.run(NET, list(MASKED)),
        lambda: wb.run(NET, [[1, 2]], loss="mse", target=MASKED),
        lambda: wb.run(NET, [[1, 2]], patch={"relu": MASKED}),
        lambda: wb.run(torch.nn.ReLU(), MASKED),
        lambda: wb.train(wb.Sequential(wb.Input("x", (None, 2)), nn.Dense(1)), (MASKED, [[1.0]])),
    ],
    ids=["input", "rows", "target", "patch", "module", "training"],
)
def test_the_hidden_values_of_a_masked_array_are_never_fed(use):
    with pytest.raises(wb.WorkbenchError, match=r"1 hidden value.*filled"):
        use()


def test_a_masked_array_that_hides_nothing_is_data():
    assert wb.run(NET, np.ma.masked_invalid([[1.0, 2.0]])).output.tolist() == [[1, 2]]
