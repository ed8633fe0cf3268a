"""Takes the README's picture, in real JupyterLab: python -m docs.screenshot"""

import tempfile
from pathlib import Path

from tests.support.bench import Bench
from tests.support.lab import running

NETWORK = """import workbench as wb
from workbench import nn

wb.Workbench(wb.Sequential(
    wb.Input("image", (None, 3, 96, 96)),
    nn.Conv2D(9, 3, activation="relu", name="conv1"),
    nn.MaxPool2D(name="pool"),
    nn.Conv2D(16, 3, activation="relu", bias_initializer=nn.init.Constant(-5), name="conv2"),
    nn.Dense(10, name="scores"),
))"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running(Path(folder)) as lab:
        bench = Bench(lab.notebook(NETWORK, size=(1340, 840)))
        bench.field("Input data").select_option("sample:photograph")
        bench.run()
        bench.select("conv1")
        bench.page.mouse.move(0, 0)
        bench.page.wait_for_timeout(1000)
        bench.root.screenshot(path=Path(__file__).with_name("workbench.png"))
