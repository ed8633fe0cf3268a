from playwright.sync_api import expect

from tests.support.bench import Bench, middle

START = "import numpy as np, workbench as wb\nfrom workbench import nn"
CHAIN = """bench = wb.Workbench(wb.Sequential(
    wb.Input("x", (None, 4)), nn.Dense(3, name="a"), nn.Dense(2, name="b")))
bench"""
WIRING = "{n.name: n.inputs for n in bench.network.graph.nodes}"


def test_case_1_is_built_by_mouse_flagged_as_zero_and_cured_by_random_input(lab):
    bench = Bench(lab.notebook(START, "bench = wb.Workbench()\nbench"))
    bench.entry("Input").click()
    bench.fill("shape", "(1, 3, 7)")
    expect(bench.box("x")).to_contain_text("(1, 3, 7)")
    bench.drag(bench.entry("Conv1DTranspose"), middle(bench.box("x")))
    expect(bench.field("channels")).to_be_visible()
    bench.fill("channels", "3")
    bench.field("activation").select_option("relu")
    bench.fill("name", "up")
    expect(bench.box("up")).to_contain_text("(1, 3, 9)")
    expect(bench.box("up")).to_contain_text("30 params")  # 3·3·3 weights and 3 biases

    bench.field("Input data").select_option("zeros")
    bench.run()
    expect(bench.box("up")).to_contain_text("ALL ZERO ← first")
    bench.report.get_by_text('because input "x" is all zero').click()
    expect(bench.root.locator(".wb-box[data-lit]")).to_have_count(2)
    assert lab.evaluate("bench.last_run.output.shape, bench.last_run.findings[0].cause") == (
        "((1, 3, 9), 'x')"
    )

    bench.field("Auto").click()
    bench.field("Input data").select_option("random")
    expect(bench.report).to_contain_text("nothing wrong found")
    expect(bench.canvas).not_to_contain_text("ALL ZERO")
    assert lab.errors == []


def test_layers_are_inserted_branched_connected_deleted_and_undone(lab):
    page = lab.notebook(START, CHAIN)
    bench = Bench(page)
    bench.drag(bench.entry("Tanh"), bench.edge_into("b"))
    expect(bench.box("tanh_1")).to_be_visible()
    assert lab.evaluate(WIRING) == "{'a': ('x',), 'tanh_1': ('a',), 'b': ('tanh_1',)}"

    bench.drag(bench.box("tanh_1"), bench.edge_into("a"))
    expect(bench.box("tanh_1")).to_contain_text("(None, 4)")
    page.keyboard.press("Delete")
    expect(bench.boxes).to_have_count(3)
    assert lab.evaluate(WIRING) == "{'a': ('x',), 'b': ('a',)}"
    page.keyboard.press("Control+z")
    expect(bench.boxes).to_have_count(4)
    bench.button("Redo").click()
    expect(bench.boxes).to_have_count(3)

    bench.drag(bench.entry("Concat"), middle(bench.box("b")))
    expect(bench.box("concat_1")).to_be_visible()
    bench.drag(bench.box("x").locator(".source"), middle(bench.box("concat_1")))
    expect(bench.box("concat_1")).to_contain_text("(None, 6)")

    page.mouse.click(*bench.edge_into("a"))
    expect(bench.root.locator(".react-flow__edge.selected")).to_have_count(1)
    page.keyboard.press("Delete")
    expect(bench.box("a")).to_have_attribute("data-symptom", "problem")
    bench.button("Undo").click()
    bench.select("a")
    bench.fill("units", "-3")
    expect(bench.box("a")).to_contain_text("units=-3")
    assert lab.errors == []


def test_a_network_is_built_and_run_from_the_keyboard(lab):
    page = lab.notebook(START, CHAIN)
    bench = Bench(page)
    bench.select("x")
    page.keyboard.press("ArrowDown")
    expect(bench.field("name")).to_have_value("a")
    page.keyboard.type("asigm\n")
    expect(bench.field("name")).to_have_value("sigmoid_1")
    page.keyboard.press("Control+d")
    expect(bench.field("name")).to_have_value("sigmoid_2")
    page.keyboard.press("r")
    bench.ended("Finished: 4 layers")
    assert lab.errors == []


def test_keys_stay_on_their_own_side_and_two_workbenches_stay_apart(lab):
    page = lab.notebook(START, CHAIN, "other = wb.Workbench(bench.network)\nother", "")
    second, first = Bench(page, 1), Bench(page)
    first.select("b")
    for key in ("d", "d", "x", "m", "0", "0", "Control+z", "Shift+Enter"):
        page.keyboard.press(key)
    first.ended()
    page.keyboard.press("Escape")
    expect(first.root.get_by_text("Select a layer")).to_have_count(2)
    expect(page.locator(".jp-CodeCell")).to_have_count(4)
    expect(page.locator(".jp-Dialog")).to_have_count(0)

    first.select("b")
    editor = page.locator(".jp-CodeCell .cm-content").last
    editor.click()
    for key in ("r", "a", "Backspace", "Delete"):
        page.keyboard.press(key)
    expect(editor).to_have_text("r")
    second.select("a")
    page.keyboard.press("Delete")
    expect(second.boxes).to_have_count(2)
    state = "[*bench.network.layers], [*other.network.layers]"
    assert lab.evaluate(state) == "(['a', 'b'], ['b'])"
    assert lab.errors == []


def test_a_name_that_looks_like_markup_stays_text(lab):
    name = '<img src=x onerror=alert(1)>"]'
    page = lab.notebook(START, CHAIN)
    bench = Bench(page)
    bench.select("a")
    bench.fill("name", name)
    expect(bench.canvas).to_contain_text(name)
    bench.field("Input data").select_option("zeros")
    bench.run()
    expect(bench.report).to_contain_text(name)
    bench.button("Code").click()
    expect(bench.root.locator(".wb-code pre")).to_contain_text("onerror=alert(1)")
    expect(page.locator('img[src="x"]')).to_have_count(0)
    assert lab.errors == []


def test_assigning_a_network_updates_the_canvas_and_its_code_can_be_copied(lab):
    page = lab.notebook(START, CHAIN)
    bench = Bench(page)
    lab.evaluate("setattr(bench, 'network', wb.Sequential(wb.Input('v', (2,)), nn.Tanh(name='t')))")
    expect(bench.box("t")).to_be_visible()
    page.context.grant_permissions(["clipboard-read"])
    bench.button("Code").click()
    bench.button("PyTorch").click()
    expect(bench.root.locator(".wb-code pre")).to_contain_text("import torch")
    bench.button("Copy").click()
    assert "def forward(self, v" in page.evaluate("navigator.clipboard.readText()")
    assert lab.errors == []
