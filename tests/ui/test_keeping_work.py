"""Nothing that a user has made is dropped or overwritten unless they were asked."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.support.processes import wait_until
from tests.support.sessions import chain, fill, large, opened, ran, wait_until_idle
from workbench import nn
from workbench.ui import storage


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


def training(epochs=10**6, **options):
    session = opened()
    session.do_template("Point classifier")
    untrained = session.draft.network
    session.do_train(data="spiral", epochs=str(epochs), **options)
    return session, untrained


def stopped(session):
    with session.lock:
        session.do_stop()
    wait_until_idle(session)
    return session.draft.network


def differs(a, b, name, other_name=None):
    return not np.array_equal(a.params[name], b.params[other_name or name])


@pytest.mark.parametrize("name", ["other.net.json", "other.onnx"])
def test_saving_asks_before_it_replaces_another_file(tmp_path, name):
    (other := tmp_path / name).write_text("precious")
    session = opened(chain())
    assert "exists already" in session.do_save(name)
    assert other.read_text() == "precious"
    assert session.do_save(name, is_confirmed=True) is None
    assert "c.bias" in wb.load(other).params


def test_a_name_without_a_suffix_is_saved_as_a_network():
    opened(chain()).do_save("mine")
    assert '"mine.net.json" exists already' in opened(chain()).do_save("mine")


def test_saving_asks_before_it_replaces_the_opened_onnx_file():
    wb.save(chain(), "model.onnx")
    session = opened()
    session.do_open("model.onnx")
    assert session.status()["savePath"] == "model.net.json"
    assert "exists already" in session.do_save("model.onnx")


def test_weights_that_were_trained_elsewhere_are_not_overwritten():
    wb.save(net := chain(), "a.net.json")
    bench = wb.Workbench("a.net.json")
    net.params["c.bias"][...] = 7
    wb.save(net, "a.net.json")
    assert "has changed" in bench._session.do_save("a.net.json")
    with pytest.raises(wb.WorkbenchError, match=r"has changed.*overwrite=True"):
        bench.save()
    assert wb.load("a.net.json").params["c.bias"][0] == 7
    bench.save(overwrite=True)
    bench.save()
    assert wb.load("a.net.json").params["c.bias"][0] == 1


def test_neither_a_template_nor_undo_aims_a_save_at_another_networks_file():
    wb.save(chain(), "mine.net.json")
    session = opened(chain())
    session.do_open("mine.net.json")
    session.do_template("CNN")
    aimed = [session.status()["savePath"]]
    for _ in range(2):
        session.do_undo()
        aimed.append(session.status()["savePath"])
    assert [path == "mine.net.json" for path in aimed] == [False, True, False]


@pytest.mark.parametrize("command", ["template", "open", "restore"])
def test_another_network_replaces_unsaved_edits_only_after_a_question(command):
    wb.save(large(), "other.net.json")
    session = opened(chain())
    (kept,) = session.unsaved_text.of(opened(large()).draft)
    argument = {"template": "CNN", "open": "other.net.json", "restore": kept}[command]
    fill(session, "b", "units", "7")
    assert "unsaved edits" in getattr(session, f"do_{command}")(argument)
    assert session.draft.network.layers["b"].units == 7
    assert getattr(session, f"do_{command}")(argument, is_confirmed=True) is None
    assert "b" not in session.draft.network.layers


@pytest.mark.parametrize("make", [chain, large])
def test_unsaved_text_brings_back_the_network_and_its_weights_in_another_kernel(tmp_path, make):
    session = opened(make())
    session.do_edit("add", kind="Dense", after=next(iter(session.draft.parts())))
    (text,) = session.unsaved_text.of(session.draft)
    assert len(text) < 5000
    restored = storage.UnsavedText().read(text, tmp_path).network
    assert restored.graph == session.draft.graph
    np.testing.assert_equal(dict(restored.params), dict(session.draft.network.params))


def test_large_unsaved_weights_are_written_once_however_many_edits_and_runs_follow(tmp_path):
    for session in [opened(large()), opened(large())] * 2:
        session.do_edit("add", kind="ReLU", after="layer:wide")
        session.unsaved_text.of(session.draft)
    assert len(list((tmp_path / "data").rglob("*.safetensors"))) == 1


def test_the_choice_of_input_and_the_curves_are_saved():
    session, _ = training(epochs=3)
    wait_until_idle(session)
    session.do_upload(["point"], "points.csv", 0, 16, b"0.5,0.25\n1.5,2.5")
    session.do_save_inputs(True)
    session.do_save("a.net.json")
    again = opened()
    again.do_open("a.net.json")
    assert again.do_training()["charts"] == session.do_training()["charts"] != []
    assert again.draft.data()["point"].tolist() == [[0.5, 0.25], [1.5, 2.5]]
    ran(again)
    assert "points.csv" in again.finished.notes[0]


@pytest.mark.parametrize(
    "bench",
    [
        {"feeds": 3, "training": []},
        {"feeds": {"x": {"source": "file:a.csv", "file": "?"}}},
        {"training": {"text": "", "charts": [], "boundary": "https://example.com/spy.png"}},
        {"training": {"text": "", "boundary": None, "charts": [{"title": "", "lines": [{}]}]}},
    ],
)
def test_a_damaged_choice_of_input_or_curve_does_not_keep_the_network_shut(tmp_path, bench):
    wb.save(chain(), file := tmp_path / "a.net.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"bench": bench}))
    draft = storage.opened(file)
    assert (list(draft.network.layers), draft.training) == (["a", "b", "c"], None)


def test_an_edit_during_training_is_kept_beside_what_was_learnt():
    session, untrained = training()
    wait_until(lambda: session.do_training()["done"] > 20, 60)
    fill(session, "hidden1", "name", "first")
    fill(session, "scores", "units", "3")
    trained = stopped(session)
    assert trained.params["scores.weight"].shape == (3, 32)
    assert differs(trained, untrained, "first.weight", "hidden1.weight")
    assert differs(trained, untrained, "hidden2.weight")
    assert "Your edits are kept" in session.remark


def test_a_template_asks_before_it_ends_a_training_and_undo_has_what_was_learnt():
    session, untrained = training()
    wait_until(lambda: session.training_task.has_new_weights(), 60)
    assert "being trained" in session.do_template("CNN")
    assert session.training_task
    session.do_template("CNN", is_confirmed=True)
    session.do_undo()
    assert differs(session.draft.network, untrained, "hidden1.weight")


def test_a_save_during_a_pause_has_the_weights_of_that_step():
    session, untrained = training()
    wait_until(lambda: session.do_training()["done"] > 20, 60)
    session.do_pause_training(True)
    wait_until(lambda: session.do_training()["status"] == "paused")
    with session.lock:
        session.do_save("a.net.json")
    saved = wb.load("a.net.json")
    assert differs(saved, untrained, "hidden1.weight")
    np.testing.assert_equal(dict(saved.params), dict(stopped(session).params))


def test_an_edit_during_a_shrink_stays_on_the_canvas():
    layers = nn.Dense(6, name="a"), nn.Dense(6, name="b"), nn.Op("Log", name="log")
    session = opened(wb.Sequential(wb.Input("x", (4, 6)), *layers))
    ran(session)
    with session.lock:
        session.do_task("shrink")
        fill(session, "b", "units", "7")
    wait_until(lambda: session.status()["task"] == "done", 120)
    assert session.draft.network.layers["b"].units == 7
    assert session.status()["hasShrunk"]
    session.do_show_shrunk()
    assert list(session.draft.network.layers) == ["log"]


def test_a_puzzle_follows_the_edits_on_its_workbench():
    puzzle = wb.puzzle(0)
    bench = wb.Workbench(puzzle.network, puzzle.inputs)
    original = puzzle.network
    fill(bench._session, next(iter(original.layers)), "name", "renamed")
    assert puzzle.network is bench.network is not original
    bench._session.do_undo()
    assert puzzle.network is bench.network is original
