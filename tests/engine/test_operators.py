"""What must hold for every operator, driven by the table in samples.py."""

import math

import numpy as np
import onnx
import pytest

from tests.engine.harness import apply, each_sample, flat, given, gradients, weights_for
from tests.engine.samples import SAMPLES
from workbench.engine import bodies
from workbench.engine.executor import Executor
from workbench.engine.nodes import Node
from workbench.engine.tape import untraced

# Their float outputs are steps, draws or copies of a shape, so they have no gradient to give.
PIECEWISE_CONSTANT = """Sign Floor Ceil Round Hardmax EyeLike Unique Bernoulli RandomNormalLike
    RandomUniformLike"""


def test_every_operator_has_a_sample():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert names - {sample.op_type for sample in SAMPLES} == set()


@each_sample
def test_gradients_match_finite_differences(sample):
    inputs = given(sample, np.float64)
    leaves = [x for x in flat(inputs.values()) if x.dtype == np.float64]
    floats = [y for y in apply(sample, inputs) if y.dtype.kind == "f"]
    found = gradients(sample, inputs, np.float64)
    is_differentiable = bool(leaves and floats) and sample.op_type not in PIECEWISE_CONSTANT.split()
    assert (found is not None) == is_differentiable == bodies.has_gradient(sample.op_type)
    if not is_differentiable:
        return

    def total(x, direction):
        original = x.copy()
        x.flags.writeable = True
        x += direction
        results = [y for y in apply(sample, inputs) if y.dtype.kind == "f"]
        value = sum((y * weights_for(y)).sum() for y in results)
        x[...] = original
        return value

    # Some of ONNX's function bodies compute in float32, whatever they are given.
    step = 1e-6 if bodies.is_native(sample.op_type) else 1e-2
    random = np.random.default_rng(1)
    for x, gradient in zip(leaves, found, strict=True):
        for direction in random.standard_normal((3, *x.shape)):
            expected = (total(x, step * direction) - total(x, -step * direction)) / (2 * step)
            actual = 0 if gradient is None else (gradient * direction).sum()
            assert actual == pytest.approx(expected, rel=max(step, 1e-5), abs=max(step, 1e-5))


@each_sample
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_floats_keep_their_width_and_inputs_their_values(sample, dtype):
    inputs = given(sample, dtype)
    outputs = apply(sample, inputs)
    np.testing.assert_equal(inputs, given(sample, dtype))
    assert all(isinstance(y, np.ndarray) for y in outputs)
    if sample.op_type != "Cast" and any(x.dtype == dtype for x in flat(inputs.values())):
        assert {y.dtype for y in outputs if y.dtype.kind == "f"} <= {np.dtype(dtype)}
    elif sample.op_type != "Cast":
        assert np.float64 not in [y.dtype for y in outputs]


@each_sample
def test_empty_tensors_pass_both_ways(sample):
    """A size that grows with N shrinks with it, in a straight line."""
    inputs = given(sample, np.float32, 0)
    none, one, two = (apply(sample, given(sample, np.float32, count)) for count in (0, 1, 2))
    depends_on_values = sample.op_type in (
        "NonZero",
        "Unique",
        "NonMaxSuppression",
        "StringNormalizer",
        "StringSplit",
    )
    for y0, y1, y2 in zip(none, one, two, strict=True):
        assert y0.dtype == y2.dtype
        assert depends_on_values or y0.shape == tuple(2 * np.array(y1.shape, int) - y2.shape)
    leaves = [x for x in flat(inputs.values()) if x.dtype == np.float32]
    for x, gradient in zip(leaves, gradients(sample, inputs, np.float32) or (), strict=False):
        assert gradient is None or untraced(gradient).shape == x.shape


def test_erf_in_float32_is_right_to_its_last_bits():
    x = np.float32([*np.linspace(-6, 6, 100_001), 1e-30, np.inf, -np.inf, np.nan])
    values = {"x": x}
    Executor().run([Node("Erf", ("x",), ("y",), {}, 13)], values)
    np.testing.assert_allclose(values["y"], [math.erf(value) for value in x], rtol=3e-7)
