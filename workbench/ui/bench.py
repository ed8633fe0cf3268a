"""`Workbench`: a network with a device switch, Run, and a layer picker."""

import os
import threading
from typing import Any

import ipywidgets as widgets

from workbench.errors import WorkbenchError
from workbench.formats.files import load
from workbench.formats.inputs import PATTERNS, patterned
from workbench.graph.network import Network
from workbench.runs import Run, run
from workbench.views import markup


class Workbench(widgets.VBox):  # type: ignore[misc]
    """Runs `net`, a network or a file, on `inputs` or on a pattern, and shows any layer."""

    def __init__(self, net: Network | str | os.PathLike[str], inputs: Any = None) -> None:
        self.network = net if isinstance(net, Network) else load(net)
        self.last_run: Run | None = None
        self._inputs, self._cancel = inputs, threading.Event()
        sources = [*PATTERNS] if inputs is None else ["given", *PATTERNS]
        self._source = widgets.Dropdown(options=sources, description="Input")
        self._device = widgets.ToggleButtons(options=[("CPU", "cpu"), ("GPU", "gpu")])
        self._run = widgets.Button(description="Run", icon="play", button_style="primary")
        self._stop = widgets.Button(description="Stop", icon="stop", disabled=True)
        self._layer = widgets.Dropdown(description="Layer")
        self._plot = widgets.Image(layout={"display": "none"})
        self._report = widgets.HTML(self.network._repr_html_())
        self._run.on_click(lambda _: threading.Thread(target=self.run, daemon=True).start())
        self._stop.on_click(lambda _: self._cancel.set())
        self._layer.observe(lambda _: self._show_layer(), "value")
        toolbar = widgets.HBox([self._run, self._stop, self._device, self._source, self._layer])
        super().__init__([toolbar, self._plot, self._report])

    def run(self) -> Run | None:
        """What the Run button does."""
        self._cancel.clear()
        self._run.disabled, self._stop.disabled = True, False
        try:
            result = run(self.network, self._data(), device=self._device.value, cancel=self._cancel)
        except WorkbenchError as error:
            self._report.value = markup.frame(markup.callout("error", str(error)))
            return None
        finally:
            self._run.disabled, self._stop.disabled = False, True
        self.last_run, self._report.value = result, result._repr_html_()
        self._layer.options = result.layers
        self._layer.value = next(
            (f.layer for f in result.findings if f.layer in result.layers), None
        )
        self._show_layer()
        return result

    def _data(self) -> Any:
        if self._source.value == "given":
            return self._inputs
        return {x.name: patterned(x, self._source.value) for x in self.network.graph.inputs}

    def _show_layer(self) -> None:
        self._plot.layout.display = None if self._layer.value else "none"
        if self.last_run and self._layer.value:
            self._plot.value = self.last_run.plot(self._layer.value)._repr_png_()  # type: ignore[attr-defined]
