"""The kernel's side of a tab, with a stand-in for the page."""

import numpy as np
import pytest

import workbench as wb
from tests.support.processes import wait_until
from tests.support.sessions import chain, fill, large, wait_until_idle
from workbench.formats import weights
from workbench.ui import feeds, storage, tab
from workbench.ui.document import Draft
from workbench.ui.templates import TEMPLATES


@pytest.fixture(autouse=True)
def own_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr(tab, "_tabs", {})
    monkeypatch.setattr(feeds, "namespace", dict)


class Page:
    """As it is after it has loaded, with its unsaved edits or else with the file's text."""

    def __init__(self, file, unsaved=None):
        self.file, self.text, self.reply = file, None, None
        self._connection = tab._Connection(self, "window")
        self._tell(piece=unsaved or (file.read_text("utf-8") if file.suffix == ".json" else ""))
        self._tell(open=file.name, root=str(file.parent), isFresh=False)
        self.session = tab._tabs["window"].session

    def send(self, message, buffers=None):
        self.text = message.get("state", {}).get("document", self.text)
        self.reply = message.get("reply", self.reply)

    def ask(self, command, **arguments):
        self._tell(id="", command=command, arguments=arguments)
        return self.reply["result"]

    def save(self):
        self.file.write_text(self.ask("text_for", path=self.file.name), "utf-8")
        self.ask("saved")

    def _tell(self, **data):
        self._connection.receive({"content": {"data": data}, "buffers": []})


def test_a_save_during_training_has_the_weights_so_far_and_says_that_they_are_unfinished(tmp_path):
    wb.save(TEMPLATES["Point classifier"][1](), file := tmp_path / "a.net.json")
    page = Page(file)
    page.ask("train", data="spiral", epochs="1000000")
    try:
        wait_until(page.session.training_task.has_new_weights, 60)
        page.save()
    finally:
        page.ask("stop")
        wait_until_idle(page.session)
    saved = storage.opened(file)
    assert saved.network.params["scores.bias"].any()
    assert saved.training["text"].startswith("Unfinished: ")


@pytest.mark.parametrize("name", ["a.net.json", "a.onnx"])
def test_a_reload_shows_a_file_that_has_changed_even_if_back_to_what_it_was(tmp_path, name):
    wb.save(chain(), file := tmp_path / name)
    page = Page(file)
    if file.suffix == ".json":
        fill(page.session, "b", "units", "17")
        page.save()
        wb.save(expected := chain(), file)
    else:
        wb.save(expected := TEMPLATES["CNN"][1](), file)
    shown = Page(file).session.draft.network
    assert {name: x.shape for name, x in shown.params.items()} == {
        name: x.shape for name, x in expected.params.items()
    }


def test_a_reload_keeps_undo_and_an_edit_that_the_page_had_not_heard_of(tmp_path):
    wb.save(chain(), file := tmp_path / "a.net.json")
    session = (page := Page(file)).session
    fill(session, "b", "units", "7")
    page.save()
    fill(session, "b", "units", "8")
    page = Page(file)
    assert page.session is session
    wb.save(chain(), file)
    assert Page(file, unsaved=page.text).session is session


def test_an_upload_waits_in_a_draft_and_the_drafts_go_with_a_save_and_with_the_tab(tmp_path):
    wb.save(large(), file := tmp_path / "a.net.json")
    page, csv = Page(file), b",".join([b"7.25"] * 1500)
    page.session.do_upload(["x"], "patients.csv", 0, len(csv), csv)
    assert len(list(weights.drafts_folder().iterdir())) == 2
    page.save()
    assert len(file.read_text("utf-8")) < 1000
    assert len(list(weights.drafts_folder().iterdir())) == 1
    tab._tabs.clear()  # the kernel has died
    page = Page(file)
    assert page.session.draft.feed("x").content == csv
    page._tell(close=True)
    assert list(weights.drafts_folder().iterdir()) == []
    assert list(Page(file).session.draft.network.layers) == ["wide"]


def test_a_shrunk_networks_tab_has_its_input_and_its_file_does_not(tmp_path):
    wb.save(chain(), file := tmp_path / "a.net.json")
    page, x = Page(file), np.full((2, 4), 7.25)
    shrunk = Draft(chain(), {"x": feeds.Feed("data:shrunk", x)})
    page.session.replace_network(shrunk, stem="small")
    page._tell(close=True)
    assert "7.25" not in (tmp_path / "small.net.json").read_text("utf-8")
    np.testing.assert_array_equal(Page(tmp_path / "small.net.json").session.draft.data()["x"], x)
