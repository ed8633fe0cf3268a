import re
from pathlib import Path

import pytest

import workbench as wb
from docs import reference

ROOT = Path(__file__).parents[1]
SAMPLES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


@pytest.mark.parametrize("page", [name for name, samples in SAMPLES.items() if samples])
def test_the_code_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples.py").write_text("\n".join(SAMPLES[page]), "utf-8")
    result = wb.isolate("samples.py", stream=False)
    assert result.status == "ok", result


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == reference.page()
