"""A worker computes what this process would, or says why it cannot."""

import importlib
import os
import sys
import textwrap
import threading

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.notebook import run_cell
from workbench import nn
from workbench.runs.result import record_of

X = np.float32([1, 2])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules to a folder on the import path, and gives the first one, imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = set()

    def write(imports=True, **sources):
        for name, source in sources.items():
            with open(f"{name.replace('__', os.sep)}.py", "w") as file:
                file.write(textwrap.dedent(source))
            names.add(name.partition("__")[0])
        importlib.invalidate_caches()
        return importlib.import_module(next(iter(sources)).replace("__", ".")) if imports else None

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]


def assert_as_here(function, **options):
    run = wb.run(nn.Lambda(function), X, **options)
    assert run.status == "ok", run.failure
    np.testing.assert_array_equal(run.output, function(X))
    return run


USES_OF_A_SETTING = {
    "attribute": "import cfg\ndef f(x): return x * cfg.SCALE",
    "by name": "import cfg\ndef f(x): return x * getattr(cfg, 'SCALE')",
    "helper": "from cfg import scale\ndef f(x): return x * scale()",
    "import inside": "def f(x):\n    import cfg\n    return x * cfg.SCALE",
    "from inside": "def f(x):\n    from cfg import SCALE\n    return x * SCALE",
    "cached helper": (
        "import cfg, functools\n@functools.lru_cache(0)\ndef g(): return cfg.SCALE\n"
        "def f(x): return x * g()"
    ),
    "decorated": "import cfg, numpy\n@numpy.errstate(all='ignore')\ndef f(x): return x * cfg.SCALE",
    "dynamic import": "import importlib\ndef f(x): return x * importlib.import_module('cfg').SCALE",
    "globals": "import cfg\ndef g(x): return x * cfg.SCALE\ndef f(x): return globals()['g'](x)",
    "object": "import cfg\nclass F:\n    def __call__(self, x): return x * cfg.SCALE\nf = F()",
    "inherited": (
        "import cfg\nclass A:\n    def __call__(self, x): return x * cfg.SCALE\n"
        "class B(A): pass\nf = B()"
    ),
}


@pytest.mark.parametrize("source", USES_OF_A_SETTING.values(), ids=USES_OF_A_SETTING)
def test_a_variable_that_was_set_in_a_module_is_seen(project, source):
    cfg = project(cfg="SCALE = 2\ndef scale(): return SCALE")
    function = project(mine=source).f
    for cfg.SCALE in (2, 7):
        assert assert_as_here(function).notes == []


def test_a_framework_and_an_isolated_script_see_it_too(project):
    cfg = project(cfg="SCALE = 2")
    function = project(mine=USES_OF_A_SETTING["attribute"]).f
    cfg.SCALE = 7
    assert_as_here(function, backend="torch")
    assert wb.isolate("print(f(1))", variables={"f": function}, stream=False).stdout.split() == [
        "7"
    ]


def test_a_module_in_a_package_is_brought_up_to_date(project):
    os.mkdir("pack")
    cfg = project(pack__cfg="SCALE = 2")
    mine = project(pack__mine="from . import cfg\ndef f(x): return x * cfg.SCALE")
    cfg.SCALE = 5
    assert_as_here(mine.f)


@pytest.mark.parametrize("edit", ["def f(x): return x * 30", "def f(x) return"])
def test_an_edit_counts_once_it_is_reloaded_and_not_before(project, edit):
    mine = project(mine="def f(x): return x * 2")
    assert_as_here(mine.f)
    project(mine=edit, imports=False)
    assert assert_as_here(mine.f).output.tolist() == [2, 4]
    project(mine="def f(x): return x * 400", imports=False)
    assert assert_as_here(importlib.reload(mine).f).output.tolist() == [400, 800]


def test_a_folder_whose_name_ends_in_packages_is_the_users_own(project):
    os.mkdir("ml-packages")
    os.chdir("ml-packages")
    mine = project(mine="SCALE = 2\ndef f(x): return x * SCALE")
    mine.SCALE = 7
    assert assert_as_here(mine.f).output.tolist() == [7, 14]
    run = wb.run(mine.f, torch.tensor(X))
    assert (run.output.tolist(), run.source("mul").line) == ([7, 14], 2)


def test_a_model_is_refused_if_the_worker_would_get_a_stale_object(project):
    mine = project(
        mine="""
        import threading, types
        STATE = types.SimpleNamespace(lock=threading.Lock(), scale=2)
        def f(x): return x * STATE.scale"""
    )
    mine.STATE.scale = 7
    with pytest.raises(wb.WorkbenchError, match=r'"mine\.STATE".*isolate=False'):
        wb.run(mine.f, torch.tensor(X))
    assert wb.run(mine.f, torch.tensor(X), isolate=False).output.tolist() == [7, 14]


def test_an_edited_file_is_never_taken_for_the_source_of_the_old_function(project):
    mine = project(mine="def f(x): return x * 2")
    project(mine="def f(x): return x * 30", imports=False)
    with pytest.raises(wb.WorkbenchError, match="has changed since"):
        wb.run(nn.Lambda(mine.f), X, backend="torch")


def test_a_file_that_is_saved_during_a_run_is_imported_again(project):
    def use_and_edit(x):
        import only_there

        with open("only_there.py", "w") as file:
            file.write("SCALE = 30")
        return x * only_there.SCALE

    project(only_there="SCALE = 2", imports=False)
    assert [wb.run(nn.Lambda(use_and_edit), X).output[0] for _ in range(2)] == [2, 30]


def test_a_module_of_the_same_name_in_another_folder_is_another_module(project):
    functions = []
    for scale in (2, 3):
        os.mkdir("next")
        os.chdir("next")
        sys.modules.pop("mine", None)
        functions.append(project(mine=f"SCALE = {scale}\ndef f(x): return x * SCALE").f)
        assert assert_as_here(functions[-1]).output[0] == scale
    os.chdir("..")  # where the first is, though the second is the one that was imported
    assert [assert_as_here(function).output[0] for function in functions] == [2, 3]


def test_what_cannot_be_copied_is_made_by_the_import_and_named(project):
    mine = project(
        mine="""
        import threading
        LOCK, SCALE = threading.Lock(), 2
        def f(x):
            with LOCK:
                return x * SCALE"""
    )
    mine.SCALE = 7
    assert '"mine.LOCK" cannot be copied' in assert_as_here(mine.f).notes[0]


def test_two_lambdas_share_the_variables_of_their_module(project):
    source = "SAVED = {}\ndef save(x): SAVED['x'] = x; return x\ndef use(x): return x + SAVED['x']"
    mine = project(mine=source)
    mine.save(100 * X)
    net = wb.Sequential(wb.Input("x", (2,)), nn.Lambda(mine.save), nn.Lambda(mine.use))
    assert net(X).tolist() == [2, 4]


def test_a_data_set_beside_a_setting_is_not_sent_and_a_deleted_variable_is_gone(project):
    data = project(data="import numpy\nSCALES, IMAGES = [2], numpy.zeros(10**7)")
    function = project(mine="import data\ndef f(x): return x * data.SCALES[0]").f
    data.SCALES = [3]
    assert len(record_of(assert_as_here(function)).spec.network.functions.data) < 10**5
    data.EXTRA = 9
    assert_as_here(lambda x: x * getattr(data, "EXTRA", 1))
    del data.EXTRA
    assert_as_here(lambda x: x * getattr(data, "EXTRA", 1))


def test_a_warm_worker_imports_a_module_once(project, tmp_path):
    mine = project(mine=f"open({str(tmp_path / 'count')!r}, 'a').write('x')\ndef f(x): return x")
    for folder in (tmp_path, tmp_path, tmp_path.parent):
        os.chdir(folder)
        assert_as_here(mine.f)
    assert (tmp_path / "count").read_text() == "xx"  # here, and there


@pytest.mark.parametrize("cache", ["cache", "lru_cache(8)", "lru_cache(8, typed=True)"])
@pytest.mark.parametrize("home", ["a module", "a notebook"])
def test_a_cache_brings_the_results_that_it_holds(project, cache, home):
    source = f"""
        import functools, random
        @functools.{cache}
        def draw(*args, **kwargs): return random.random() if args != (2,) else draw(1) + 1
        def f(x): return x * draw() + draw(2) + draw("a", (1, 2)) + draw(1.5, b=2, c=None)"""
    function = project(mine=source).f if home == "a module" else run_cell(source)["f"]
    function(X)
    assert assert_as_here(function).notes == []


def test_a_closure_that_cannot_be_copied_is_refused():
    lock = threading.Lock()
    with pytest.raises(wb.WorkbenchError, match="cannot be sent to the worker"):
        wb.run(nn.Lambda(lambda x: lock and x), X)


def test_a_torch_module_keeps_its_classes_as_they_are_here(project):
    source = """
        import dataclasses, enum, typing, torch
        class Mode(enum.Enum):
            ON = 1
        @dataclasses.dataclass(frozen=True)
        class Config:
            sizes: list = dataclasses.field(default_factory=list)
            mode: Mode = Mode.ON
        class Pair(typing.NamedTuple):
            a: torch.Tensor
            b: int = 1
        class Net(torch.nn.Module):
            scale = 2
            def __init__(self):
                super().__init__()
                self.config = Config()
            @torch.no_grad()
            def forward(self, x):
                assert self.config == Config() and self.config.mode is Mode.ON
                return Pair(x * self.scale).a + 1"""
    mine = project(mine=source)
    mine.Net.scale = 7
    project(mine=source.replace("+ 1", "+ 100"), imports=False)
    run = wb.run(mine.Net().eval(), X)
    assert (run.output.tolist(), run.notes) == ([8, 15], [])
    assert wb.from_torch(mine.Net(), X)(X).tolist() == [8, 15]


def test_functions_cannot_travel_to_another_version_of_python(old_python):
    class Local(torch.nn.Module):
        def forward(self, x):
            return x

    for model in nn.Lambda(lambda x: x), Local():
        with pytest.raises(wb.WorkbenchError, match=r"functions cannot travel .* Python 3\.8"):
            wb.run(model, X, python=old_python)
