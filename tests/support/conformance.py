"""ONNX's own node tests, with ONNX's own comparison."""

import functools
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner


@functools.cache
def cases():
    """By name, those that use the default domain only."""
    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    return {
        case.name: case
        for case in found
        if all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
    }


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | float | int) else value


def check(case, compute):
    for inputs, expected in case.data_sets:
        outputs = compute(list(map(plain, inputs)))
        Runner.assert_similar_outputs(list(map(plain, expected)), outputs, case.rtol, case.atol)


# docs/measurements.md lists these too.
KNOWN_FAILURES = {
    r"test_bernoulli.*": "it expects one particular random draw",
    r"test_logsoftmax_small_log_probability_.*_expanded.*": "Log(ReduceSum(Exp)) rounds it to 0",
    r"test_attention_4d_causal_fp16_expanded": "2 of 192 values differ in float16's last bits",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts ceil_mode's overhang as padding, which ONNX Runtime and PyTorch do not"
    ),
    r"test_loop16_seq_none": "ONNX's runner cannot compare a scalar inside a sequence",
}


def reason_for(name):
    return next((why for names, why in KNOWN_FAILURES.items() if re.fullmatch(names, name)), None)
