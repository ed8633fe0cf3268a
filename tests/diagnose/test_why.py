import numpy as np
import pytest

import workbench as wb
from tests.support.peers import normal
from workbench import nn


def path(trail):
    return [(cell.name, cell.index) for cell in trail.cells]


def test_a_nan_is_followed_through_layers_that_move_and_mix_it():
    net = wb.Sequential(
        wb.Input("x", (2, 1, 6, 6)),
        nn.Op("Sqrt", name="root"),
        nn.MaxPool2D(name="pool"),
        nn.Transpose((0, 1, 3, 2), name="turn"),
        nn.Dense(3, "relu", name="fc"),
    )
    x = np.ones((2, 1, 6, 6))
    x[0, 0, 0, 0], x[1, 0, 1, 4] = -1, -4
    trail = wb.run(net, x).why("fc", (1, 2))
    assert path(trail) == [
        ("fc", (1, 2)),
        ("turn", (1, 0, 2, 0)),
        ("pool", (1, 0, 0, 2)),
        ("root", (1, 0, 1, 4)),
    ]
    assert (trail.cause, trail.message) == ("root", '"root" (Sqrt) made it, from -4.')


def test_a_nan_is_followed_to_the_inf_behind_it_and_to_a_weight():
    net = wb.Sequential(wb.Input("x", (1, 3)), nn.Dense(2, name="fc"), nn.Op("Sin", name="sin"))
    net.params["fc.weight"][1, 2] = np.inf
    assert path(wb.run(net, [[1, 1, 1]]).why("sin")) == [
        ("sin", (0, 1)),
        ("fc", (0, 1)),
        ("fc.weight", (1, 2)),
    ]


def test_a_zero_is_followed_to_the_relu_or_the_input_that_made_it():
    net = wb.Sequential(wb.Input("x", (2, 2)), nn.ReLU(name="relu"), nn.Reshape((4,), name="flat"))
    run = wb.run(net, [[1, -3], [0, 2]])
    assert "-3" in run.why("flat", 1).message
    assert run.why("flat", 1).cause == "relu"
    assert path(run.why("flat", -2))[-1] == ("x", (1, 0))
    assert "ordinary" in run.why("flat", 0).message


def test_a_zero_from_dropout_is_not_blamed_on_its_input():
    run = wb.run(nn.Dropout(0.5, name="drop"), normal(4, 4), training=True)
    assert path(run.why("drop")) == [("drop", tuple(np.argwhere(run.output == 0)[0]))]


def test_a_cell_that_is_not_there_is_refused():
    with pytest.raises(wb.WorkbenchError, match=r"shape \(2,\)"):
        wb.run(nn.ReLU(name="relu"), [1.0, 2.0]).why("relu", (0, 5))
