"""What must hold for every operator, driven by the table in samples.py."""

import numpy as np
import onnx
import pytest

from tests.engine.samples import SAMPLES, N, Random, Sequence
from workbench.engine import bodies
from workbench.engine.executor import Executor
from workbench.engine.nodes import Node
from workbench.engine.tape import Tape, Traced, untraced

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.op_type)

# Their float outputs are steps, draws or copies of a shape, so they have no gradient to give.
PIECEWISE_CONSTANT = """Sign Floor Ceil Round Hardmax EyeLike Unique Bernoulli RandomNormalLike
    RandomUniformLike"""


def given(sample, dtype, count=2):
    """Read-only inputs by name, so that an operator that writes into one fails."""
    random = np.random.default_rng(0)

    def made(item):
        if isinstance(item, Sequence):
            return [made(part) for part in item.items]
        array = item.make(random, dtype, count) if isinstance(item, Random) else np.array(item)
        if not isinstance(item, Random) and array.dtype == np.float64:
            array = array.astype(np.float32)
        array.flags.writeable = False
        return array

    items = {f"x{i}": item for i, item in enumerate(sample.inputs) if item is not None}
    items |= {"outer": Random((N, 3))} if sample.op_type == "If" else {}
    return {name: made(item) for name, item in items.items()}


def flat(values):
    return [x for value in values for x in (flat(value) if isinstance(value, list) else [value])]


def node_of(sample):
    inputs = tuple("" if item is None else f"x{i}" for i, item in enumerate(sample.inputs))
    outputs = tuple(f"y{i}" for i in range(sample.outputs))
    return Node(sample.op_type, inputs, outputs, sample.attributes, sample.opset)


def apply(sample, inputs, executor=None):
    node, values = node_of(sample), dict(inputs)
    (executor or Executor()).run([node], values)
    return flat(values[name] for name in node.outputs)


def gradients(sample, inputs, dtype, executor=None):
    """Of a weighted sum of the outputs, for each input of that type. None: nothing was traced."""
    tape, executor = Tape(), executor or Executor()

    def watched(x):
        if isinstance(x, list):
            return [watched(item) for item in x]
        return tape.watch(executor.place(x)) if x.dtype == dtype else x

    traced = {name: watched(x) for name, x in inputs.items()}
    outputs = [y for y in apply(sample, traced, executor) if isinstance(y, Traced)]
    for y in outputs:
        y.accumulate(executor.place(weights_for(y).astype(y.dtype)))
    tape.rewind()
    leaves = [x for x in flat(traced.values()) if isinstance(x, Traced)]
    return [x.gradient for x in leaves] if outputs else None


def weights_for(y):
    return np.cos(np.arange(y.size) + 1.0).reshape(y.shape)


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
