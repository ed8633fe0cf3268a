import json
import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy import tanh as squash

import workbench as wb
from tests.nn.cases import CASES
from tests.support.peers import network_of
from tests.support.sessions import large
from workbench import nn
from workbench.ui import storage

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my model.net.json"


def small():
    return wb.Sequential(wb.Input("x", (None, 2)), nn.Dense(3, "relu", name="größe"), seed=4)


@pytest.mark.parametrize("case", CASES, ids=[repr(case[0]) for case in CASES])
def test_every_layer_comes_back_the_same(case, file):
    net = network_of(case[0], *case[1])
    wb.save(net, file)
    loaded = wb.load(file)
    assert loaded.graph == net.graph
    np.testing.assert_equal(dict(loaded.params), dict(net.params))


def test_the_version_1_sample_opens_whole():
    net = wb.load(SAMPLES / "version-1.net.json", trust=True)
    assert (net.problems, net.seed, net.init) == ([], 7, nn.init.Normal(0.05))
    assert net.inputs == {"x": (None, 2), "keep": ("batch", 2)}
    assert list(net.layers) == ["fc", "double", "offsets", "shift", "masked"]
    # fc gives relu(1 - 4 + 1, 3 + 8 + 1); then come × 2, + (10, 20), and a mask on the first.
    outputs = wb.run(net, {"x": [[1, 2]], "keep": [[False, True]]}).outputs
    assert {name: y.tolist() for name, y in outputs.items()} == {
        "masked": [[-np.inf, 44]],
        "fc": [[0, 12]],
    }


def test_the_version_2_sample_opens_whole():
    net = wb.load(SAMPLES / "version-2.net.json")
    assert {node.name: node.scope for node in net.graph.nodes} == {
        "b.inner.fc": ("b", "b.inner"),
        "b.inner": ("b", "b.inner"),
        "b": ("b",),
        "b.after": (),
    }
    # fc gives (1 + 4, 3 + 8), and the Residual adds its input.
    assert wb.run(net, [[1, 2]]).output.tolist() == [[6, 13]]
    feed = storage.opened(SAMPLES / "version-2.net.json").feed("x")
    assert feed.content.tolist() == [[1, 2]]


def test_the_version_2_notebook_opens_with_the_input_that_it_holds():
    draft = storage.opened(SAMPLES / "version-2.ipynb")
    assert draft.network.layers["fc"].units == 3
    assert draft.feed("x").content.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "constant",
    [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.array(1.5, ml_dtypes.bfloat16),
        np.array([1.5, 2], ml_dtypes.float8_e4m3fn),
        np.array([-3, 7, 1], ml_dtypes.int4),
        np.array(["é", ""], object),
        np.zeros((0, 2), bool),
    ],
    ids=lambda array: str(array.dtype),
)
def test_constants_and_attributes_of_any_type_come_back(constant, file):
    x = wb.Input("x", constant.shape, constant.dtype)
    joined = nn.Op("SequenceConstruct", name="join")(x, constant, check=False)
    wb.save(wb.Network(joined, nn.Op("Constant", value=constant, name="c")(), check=False), file)
    loaded = wb.load(file)
    for copy in (loaded.params["join.input1"], loaded.layers["c"].attributes["value"]):
        assert (copy.dtype, copy.tolist()) == (constant.dtype, constant.tolist())


def test_a_broken_network_is_kept_as_it_is(file):
    wb.save(wb.Sequential(wb.Input("x", (1, 2, 3)), nn.Conv1D(2, 1, groups=0), check=False), file)
    (problem,) = wb.load(file).problems
    assert "groups=0" in problem.message


def test_a_lambda_runs_only_when_trusted(file, tmp_path):
    def doubled(x):
        return 2 * squash(x)

    first, second = nn.Lambda(lambda x: x + 1), nn.Lambda(lambda x: np.negative(x))
    wb.save(
        wb.Sequential(wb.Input("x", (1,)), first, second, nn.Lambda(doubled), nn.Lambda(np.abs)),
        file,
    )
    assert wb.load(file, trust=True)([1]).item() == pytest.approx(2 * np.tanh(2))

    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\nabs"
    file.write_text(file.read_text().replace('"lambda x: x + 1"', json.dumps(trap)))
    wb.load(file, trust=True)
    with pytest.raises(wb.WorkbenchError, match="trust=True"):
        wb.load(file)([1])
    assert wb.run(wb.load(file), [1], check=False).status == "error"
    assert not (tmp_path / "ran").exists()


def test_a_lambda_that_needs_variables_is_refused_by_name(file):
    gain, offset = 2, 1
    net = wb.Sequential(wb.Input("x", (1,)), nn.Lambda(lambda x: gain * x + offset, name="f"))
    with pytest.raises(wb.WorkbenchError, match=r'"f".*"gain" and "offset"'):
        wb.save(net, file)
    assert not list(file.parent.iterdir())


def test_a_small_network_is_one_file(file):
    wb.save(small(), file)
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("copy", ["copy.net.json", "m.bak"])
def test_old_weights_are_removed_unless_a_copy_needs_them(file, copy):
    for value in (1, 2, 3):
        wb.save(large(value), file)
        if value == 1:
            shutil.copy(file, file.with_name(copy))
    assert len(list(file.parent.glob("*.safetensors"))) == 2
    file.with_name(copy).replace(file)
    assert wb.load(file).params["wide.weight"][0, 0] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="uses modes and links")
def test_a_link_opens_and_a_save_through_it_keeps_its_target_whole(file, tmp_path):
    wb.save(large(1), file)
    file.chmod(0o600)
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links" / "link.net.json").symlink_to(file)
    assert wb.load(link).params["wide.weight"][0, 0] == 1
    wb.save(large(2), link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
    assert [wb.load(x).params["wide.weight"][0, 0] for x in (link, file)] == [2, 2]


@pytest.mark.parametrize(("name", "words"), [("../my", "same folder"), ("lost", "not beside it")])
def test_a_weights_file_that_is_elsewhere_is_named(file, name, words):
    wb.save(large(), file)
    file.write_text(file.read_text().replace('"my model', f'"{name}'))
    with pytest.raises(wb.WorkbenchError, match=f"my model.net.json.*{words}"):
        wb.load(file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(file, encoding):
    wb.save(small(), file)
    file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert wb.load(file).graph == small().graph


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 2', '"version": 3', "version 3.*Upgrade"),
        ('"type"', '"scope": "b", "type"', 'größe.*"scope" must be a list'),
        ('"type"', '"scope": ["b", 1], "type"', 'größe.*"scope" must be a list of names'),
        ('"type"', '"scope": [""], "type"', 'größe.*"scope".*cannot be empty'),
        ('"Dense"', '"Dens"', 'größe.*Did you mean "Dense"'),
        ('"units"', '"unit"', 'Did you mean "units"'),
        ('"units": 3, ', "", 'needs "units"'),
        ('"seed": 4', '"seed": 4, "seed": 5', "twice"),
        ('"seed": 4', '"seed": "4"', "whole number"),
        ('"seed": 4,', '"seed": 4', "line 1"),
        ('"relu"', "[" * 5000 + "]" * 5000, "100 deep"),
        ('"relu"', "[" * 200 + "]" * 200, "100 deep"),
        ('"größe.bias": ', '"größe.bias": 3, "other": ', "größe.bias.*not an array"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_file_gets_a_message_that_names_the_cause(file, old, new, words):
    wb.save(small(), file)
    file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(wb.WorkbenchError, match=f"my model.net.json.*{words}"):
        wb.load(file)


@pytest.mark.parametrize("name", ["a.net.json", "a.ONNX"])
@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1", "LFS"), (b"\x08\xff{", "not")],
)
def test_what_is_no_network_is_refused(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.load(tmp_path / name)
