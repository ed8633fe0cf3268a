import numpy as np
import onnx
import pytest

import workbench as wb
from tests.support import conformance
from tests.support.conformance import KNOWN_FAILURES, reason_for
from workbench import onnx_backend
from workbench.engine import bodies
from workbench.formats.onnx_import import network_of


def test_the_node_tests_pass_but_for_the_known_ones():
    failures = {}
    for name, case in conformance.cases().items():
        try:
            conformance.check(case, onnx_backend.prepare(case.model).run)
        except Exception as error:
            failures[name] = error
    assert {name: error for name, error in failures.items() if not reason_for(name)} == {}
    assert set(map(reason_for, failures)) == set(KNOWN_FAILURES.values())
    assert len(conformance.cases()) - len(failures) >= 2175


def test_the_node_tests_also_pass_as_networks_in_the_worker():
    failures = {}
    for name, case in conformance.cases().items():
        if reason_for(name) or "_expanded" in name:
            continue
        net = network_of(case.model)

        def compute(inputs, net=net):
            run = wb.run(net, dict(zip(net.inputs, inputs, strict=True)))
            assert run.status == "ok", run.failure
            assert run.layers[-1] in repr(run)
            return list(run.outputs.values())

        try:
            conformance.check(case, compute)
        except Exception as error:
            failures[name] = error
    assert failures == {}


def test_the_loop_that_the_runner_cannot_judge_is_right():
    case = conformance.cases()["test_loop16_seq_none"]
    ((inputs, (expected,)),) = case.data_sets
    np.testing.assert_equal(onnx_backend.run_model(case.model, inputs)[0], expected)


def test_every_operator_of_the_default_domain_can_run():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert len(names) >= 209
    assert bodies.missing([("", name) for name in names], {}) == []


def test_the_backend_runs_one_node_and_refuses_an_unknown_one():
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    assert onnx_backend.run_node(node, [np.array([2])])["y"] == -2
    node.domain = "acme"
    with pytest.raises(wb.WorkbenchError, match=r"acme\.Neg"):
        onnx_backend.run_node(node, [np.array([2])])
