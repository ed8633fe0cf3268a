import numpy as np
import pytest

import workbench as wb
from workbench import nn


def test_shapes_and_parameters_are_known_as_the_network_is_built():
    net = wb.Sequential(
        wb.Input("x", (None, 1, 28, 28)),
        nn.Conv2D(8, 5, name="conv"),
        nn.MaxPool2D(name="pool"),
        nn.Dense(10, name="fc"),
    )
    assert net.shapes["pool"] == (None, 8, 12, 12)
    assert net.params["fc.weight"].shape == (10, 8 * 12 * 12)
    assert net.parameter_count == 8 * 26 + 10 * (8 * 12 * 12 + 1)
    assert list(net.layers) == ["conv", "pool", "fc"]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.Conv2D(4, 5, name="bad"), r'at least 5×5, but "x" gives 3×3.*padding=1'),
        (nn.Conv2D(4, 1, groups=3, name="bad"), "groups=3.*common divisor"),
        (nn.Conv1D(4, 1, name="bad"), r"3 axes.*\(None, 16, 3, 3\)"),
        (nn.Dense(4, in_units=10, name="bad"), "expect 10.*144"),
        (nn.Dense(0, name="bad"), "units=0.*at least 1"),
        (nn.Dense(4, activation="rleu", name="bad"), '"relu"'),
        (nn.Reshape((0, 7, -1), name="bad"), "144 values do not fit 7"),
        (nn.Softmax(axis=4, name="bad"), "from -4 to 3"),
        (nn.Op("Rleu", name="bad"), 'Did you mean "Relu"'),
        (nn.Op("Softmax", axes=1, name="bad"), 'Did you mean "axis"'),
    ],
    ids=repr,
)
def test_a_mismatch_names_the_layer_the_values_and_the_remedy(layer, words):
    with pytest.raises(wb.WorkbenchError, match=f'"bad".*{words}'):
        wb.Sequential(wb.Input("x", (None, 16, 3, 3)), layer)


def test_a_layer_used_twice_shares_its_weights():
    x, fc = wb.Input("x", (1, 1)), nn.Dense(1, use_bias=False, name="fc")
    net = wb.Network(fc(fc(x)), init=nn.init.Constant(3))
    run = wb.run(net, [[2]], backward=True)
    assert list(net.params) == ["fc.weight"]
    assert (run.output.item(), run.gradients["fc.weight"].item()) == (18, 12)


def test_two_layers_of_one_name_are_refused():
    with pytest.raises(wb.WorkbenchError, match='"a" is used more than once'):
        wb.Sequential(wb.Input("x", (1,)), nn.ReLU(name="a"), nn.Tanh(name="a"))


def test_a_deep_network_needs_no_recursion():
    net = wb.Sequential(wb.Input("x", (1,)), *(nn.ReLU() for _ in range(3000)))
    assert net([2]).item() == 2


@pytest.mark.parametrize(
    ("init", "mean", "std"),
    [
        (nn.init.Zero(), 0, 0),
        (nn.init.One(), 1, 0),
        (nn.init.Constant(0.5), 0.5, 0),
        (nn.init.Uniform(0.3), 0, 0.3 / np.sqrt(3)),
        (nn.init.Normal(0.05), 0, 0.05),
        (nn.init.Xavier(), 0, np.sqrt(2 / (400 + 200))),
        (nn.init.He(), 0, np.sqrt(2 / 400)),
    ],
    ids=repr,
)
def test_initialisers_draw_what_their_formulas_say(init, mean, std):
    net = wb.Sequential(wb.Input("x", (1, 400)), nn.Dense(200, name="fc"), init=init)
    weight = net.params["fc.weight"]
    assert (weight.mean(), weight.std()) == pytest.approx((mean, std), rel=0.02, abs=0.001)
    assert not net.params["fc.bias"].any()


def test_an_absurd_shape_tensor_does_not_hang_inference():
    assert nn.Op("Expand")(wb.Input("x", (1,)), wb.Input("shape", (2**60,), "int64")).shape is None


def test_a_block_names_its_parts_and_shares_them_when_used_twice():
    block = nn.Sequential(nn.Residual(nn.Dense(2, name="fc"), name="res"), name="stage")
    x = wb.Input("x", (1, 2))
    net = wb.Network(block(block(x)), init=nn.init.One())
    assert list(net.params) == ["stage.res.fc.weight", "stage.res.fc.bias"]
    run = wb.run(net, [[1, 2]])
    assert (run["stage"].tolist(), run.output.tolist()) == ([[4, 5]], [[13, 14]])


def test_attention_returns_its_weights_and_blames_a_closed_mask():
    x, keep = wb.Input("x", (2, 3, 4)), wb.Input("keep", (2, 3), "bool")
    net = wb.Network(nn.MultiHeadAttention(2, return_weights=True, name="a")(x, mask=keep))
    run = wb.run(net, {"x": np.ones((2, 3, 4)), "keep": [[1, 1, 0], [0, 0, 0]]})
    assert run.outputs["a:1"][0, 0, 0].tolist() == [0.5, 0.5, 0]
    assert [(f.kind, f.layer, f.cause) for f in run.findings] == [("nan", "a", "keep")]
