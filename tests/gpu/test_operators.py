"""Every operator gives the CPU's answers, also where CuPy on its own would not."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.engine.harness import assert_agrees_with_the_host, each_sample
from tests.support import conformance
from workbench import onnx_backend


def on_gpu(op_type, *inputs, **attributes):
    node = onnx.helper.make_node(
        op_type, [f"x{i}" for i in range(len(inputs))], ["y"], **attributes
    )
    return onnx_backend.run_node(node, list(map(np.asarray, inputs)), "CUDA")["y"]


def test_the_node_tests_pass():
    failures = {}
    for name, case in conformance.cases().items():
        try:
            if not conformance.reason_for(name):
                conformance.check(case, onnx_backend.prepare(case.model, "CUDA").run)
        except Exception as error:
            failures[name] = repr(error)[:200]
    assert not failures, "\n".join(map(str, failures.items()))


@each_sample
@pytest.mark.parametrize(("dtype", "count"), [(np.float32, 2), (np.float16, 2), (np.float32, 0)])
def test_values_and_gradients_match_the_cpu(cupy, sample, dtype, count):
    assert_agrees_with_the_host(sample, cupy, dtype, count)


@pytest.mark.parametrize(
    ("op_type", "operands"),
    [
        ("Gather", [[3]]),
        ("GatherElements", [[-4]]),
        ("GatherND", [[[3]]]),
        ("ScatterElements", [[3], [1.0]]),
        ("ScatterND", [[[3]], [1.0]]),
    ],
)
def test_an_index_out_of_range_does_not_wrap(op_type, operands):
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        on_gpu(op_type, [1.0, 2.0, 3.0], *operands)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("none", [4, 1]), ("add", [10, 1]), ("mul", [24, 1]), ("max", [4, 1]), ("min", [1, 1])],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_writes_to_one_cell_happen_in_order(reduction, expected, dtype):
    operands = np.ones(2, dtype), [0, 0, 0], np.array([2, 3, 4], dtype)
    assert on_gpu("ScatterElements", *operands, reduction=reduction).tolist() == expected


def test_a_scattered_maximum_keeps_float64_and_nan():
    y = on_gpu("ScatterElements", [0.0, 0.0], [0, 1], [1 + 1e-12, np.nan], reduction="max")
    np.testing.assert_array_equal(y, [1 + 1e-12, np.nan])


def test_the_remainder_is_exact_for_large_quotients_and_infinity():
    a, b = np.float32([1e10, 5, -5]), np.float32([3, np.inf, 3])
    np.testing.assert_array_equal(on_gpu("Mod", a, b, fmod=1), [10**10 % 3, 5, -2])
    np.testing.assert_array_equal(on_gpu("Mod", a, b), [10**10 % 3, 5, 1])


def test_casts_out_of_range_give_the_cpus_answer():
    x = np.float32([np.nan, 3e9, -1, 300])
    assert on_gpu("Cast", x, to=onnx.TensorProto.INT32).tolist() == [-(2**31), -(2**31), -1, 300]
    assert on_gpu("Cast", x, to=onnx.TensorProto.UINT8).tolist() == [0, 0, 255, 300 - 256]


def test_erf_keeps_float16_and_a_reduction_gives_an_array():
    assert on_gpu("Erf", np.float16([1])).dtype == np.float16
    assert on_gpu("ReduceSum", np.float32([1, 2]), keepdims=0) == np.array(3, np.float32)


def test_a_product_of_matrices_keeps_all_of_float32():
    x = np.eye(64, dtype=np.float32) * (1 + 2**-20)  # TF32 would round this to 1
    np.testing.assert_array_equal(on_gpu("MatMul", x, np.eye(64, dtype=np.float32)), x)


@pytest.mark.parametrize("op_type", ["Relu", "ReduceMax", "GlobalMaxPool", "Softmax", "Clip"])
def test_a_nan_is_never_dropped(op_type):
    assert np.isnan(on_gpu(op_type, np.float32([[[1, np.nan, 2]]]))).any()


def test_a_bound_that_was_computed_on_the_device_can_slice():
    assert on_gpu("Slice", [1.0, 2.0, 3.0], [1], [2]).tolist() == [2]
