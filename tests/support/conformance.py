"""ONNX's own node tests, with ONNX's own comparison."""

import functools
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
