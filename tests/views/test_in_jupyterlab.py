import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from tests.support import models


def test_resnet18_shows_its_activations(lab, resnet_file):
    np.save(lab.folder / "photo.npy", models.photograph())
    page = lab.notebook(
        "import numpy as np, workbench as wb",
        f"wb.run(wb.load({str(resnet_file)!r}), np.load('photo.npy'))",
    )
    row = page.locator(".jp-OutputArea tr", has_text="/layer4/layer4.1/conv2/Conv")
    expect(row).to_contain_text("(1, 512, 7, 7)")
    assert row.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)") == [True] * 2
    assert lab.errors == []


def test_the_starter_notebook_runs_to_its_end(lab):
    shutil.copy(Path(__file__).parents[2] / "notebooks" / "start.ipynb", lab.folder)
    page = lab.visit()
    lab.run_all("start.ipynb")
    expect(page.get_by_text("of the cell crashed with SIGSEGV")).to_be_attached()
    expect(page.get_by_text("ALL ZERO ← first").first).to_be_attached()
    expect(page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    assert lab.errors == []
