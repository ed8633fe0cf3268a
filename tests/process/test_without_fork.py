"""How framework scripts run on Windows and macOS. Linux is made to do the same."""

import importlib
import os
import sys

import numpy as np
import psutil
import pytest
import torch

import workbench as wb
from tests.support.processes import is_gone, wait_until
from tests.support.torch_runs import ran
from workbench import nn
from workbench.process import pool
from workbench.process.child import system

NET = wb.Sequential(wb.Input("x", (1, 2)), nn.Dense(1, name="fc"), init=nn.init.One())


@pytest.fixture(autouse=True, scope="module")
def without_fork():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "CAN_FORK", False)
        yield
    pool.retire(lambda _: True)


def test_a_backward_run_follows_a_forward_one():
    assert wb.run(NET, [[1, 2]], backend="torch").output == 3
    run = wb.run(NET, [[1, 2]], backend="torch", backward=True)
    assert run.gradients["fc.weight"].tolist() == [[1, 2]]


def test_a_module_that_was_reloaded_runs_its_new_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_model.py").write_text("def model(x):\n    return x + 1")
    module = importlib.import_module("edited_model")
    monkeypatch.setitem(sys.modules, "edited_model", sys.modules.pop("edited_model"))
    assert ran(module.model, torch.ones(1)).output == 2
    file.write_text("def model(x):\n    return x + 100")
    assert ran(importlib.reload(module).model, torch.ones(1)).output == 101


def test_only_the_same_model_runs_in_a_used_process_and_a_crash_is_survived(tmp_path):
    def model(x):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        if x < 0:
            os.abort()
        return x

    log = tmp_path / "log"
    runs = [wb.run(model, torch.full((1,), x)) for x in (1.0, 2.0, -1.0)]
    assert [run.status for run in runs] == ["ok", "ok", "crashed"]
    assert (runs[2].failure.signal, runs[2].failure.layer) == ("SIGABRT", None)
    taped, untaped, *again, crashed, confirmed = map(int, log.read_text().split())
    assert [*again, crashed] == [taped] * 3
    assert len({taped, untaped, confirmed}) == 3
    assert not psutil.pid_exists(untaped) or is_gone(psutil.Process(untaped))


def test_a_spare_imports_the_framework_before_it_is_needed():
    def spares():
        children = psutil.Process().children(recursive=True)
        return [x for x in children if any("onnxruntime_py" in y.path for y in x.memory_maps())]

    pool.retire(lambda _: True)
    assert wb.run(NET, np.ones((1, 2)), backend="onnxruntime").output == 2
    wait_until(lambda: len(spares()) == 2, 120)
    used = spares()
    for spare in used:
        spare.kill()
    wait_until(lambda: all(map(is_gone, used)))
    assert wb.run(NET, np.ones((1, 2)), backend="onnxruntime").output == 2
