"""Recurrent layers. Gates are stored in Gluon's and PyTorch's order, which is not ONNX's."""

from typing import Annotated, Any, ClassVar, Literal

from workbench.graph.arguments import Between, Count, Fraction, Natural
from workbench.graph.layer import Layer, Parameter
from workbench.graph.lowering import Lowering
from workbench.graph.specs import Spec
from workbench.nn.checks import Init, fixed_size, parameter, require_rank
from workbench.nn.dense import dropped

_AXES = {"T": "time", "N": "batch", "C": "features"}


class _Stacked(Layer):
    hidden_size: Count
    num_layers: Annotated[int, Between(1, 1000)] = 1


class _Activated(_Stacked):
    """Puts RNN's `activation` third among its arguments, as in Gluon."""

    activation: Literal["relu", "tanh"] = "relu"


class _Recurrent(_Stacked):
    layout: Literal["TNC", "NTC"] = "TNC"
    dropout: Fraction = 0
    bidirectional: bool = False
    i2h_weight_initializer: Init = None
    h2h_weight_initializer: Init = None
    i2h_bias_initializer: Init = "zeros"
    h2h_bias_initializer: Init = "zeros"
    input_size: Natural = 0

    gate_order: ClassVar[tuple[int, ...]]  # which stored gate goes to each of ONNX's places

    @property
    def _sides(self) -> str:
        return "lr" if self.bidirectional else "l"

    def options(self) -> dict[str, Any]:
        return {}

    def infer(self, x: Spec) -> Spec:
        require_rank(x, [_AXES[letter] for letter in self.layout])
        return x.shaped([*x.sizes[:2], self.hidden_size * len(self._sides)])

    def parameters(self, x: Spec) -> dict[str, Parameter]:
        rows = self.hidden_size * len(self.gate_order)
        found: dict[str, Parameter] = {}
        inputs = fixed_size(x, x.sizes[2], "features", self.input_size)
        for depth in range(self.num_layers):
            for cell in (f"{side}{depth}" for side in self._sides):
                found |= {
                    f"{cell}_i2h_weight": parameter(self.i2h_weight_initializer, rows, inputs),
                    f"{cell}_h2h_weight": parameter(
                        self.h2h_weight_initializer, rows, self.hidden_size
                    ),
                    f"{cell}_i2h_bias": parameter(self.i2h_bias_initializer, rows),
                    f"{cell}_h2h_bias": parameter(self.h2h_bias_initializer, rows),
                }
            inputs = self.hidden_size * len(self._sides)
        return found

    def _packed(self, g: Lowering, depth: int, name: str) -> str:
        """One kind of parameter for all directions, as ONNX wants it: (directions, gates·H, …)."""
        sides, count = [], len(self.gate_order)
        for side in self._sides:
            stored = g.parameter(f"{side}{depth}_{name}")
            gates = g.multiple(count, "Split", stored, num_outputs=count)
            ordered = g.op("Concat", *(gates[index] for index in self.gate_order), axis=0)
            sides.append(g.op("Unsqueeze", ordered, [0]))
        return g.op("Concat", *sides, axis=0)

    def lower(self, g: Lowering, x: Spec) -> str:
        y = x.name if self.layout == "TNC" else g.op("Transpose", x, perm=(1, 0, 2))
        for depth in range(self.num_layers):
            biases = (self._packed(g, depth, name) for name in ("i2h_bias", "h2h_bias"))
            y = g.op(
                self.kind,
                dropped(g, y, self.dropout if depth else 0),
                self._packed(g, depth, "i2h_weight"),
                self._packed(g, depth, "h2h_weight"),
                g.op("Concat", *biases, axis=1),
                hidden_size=self.hidden_size,
                direction="bidirectional" if self.bidirectional else "forward",
                **self.options(),
            )  # (T, directions, N, H)
            y = g.op("Transpose", y, perm=(0, 2, 1, 3))
            y = g.op("Reshape", y, [0, 0, self.hidden_size * len(self._sides)])
        return y if self.layout == "TNC" else g.op("Transpose", y, perm=(1, 0, 2))


class RNN(_Recurrent, _Activated):
    """h = activation(W·x + U·h + b) at each step. (T, N, C) → (T, N, directions · hidden_size)."""

    gate_order = (0,)

    def options(self) -> dict[str, Any]:
        return {"activations": (self.activation.capitalize(),) * len(self._sides)}


class GRU(_Recurrent):
    """A gated recurrent unit. (T, N, C) → (T, N, directions · hidden_size).

    Its gates are stored as reset, update, new.
    """

    gate_order = (1, 0, 2)

    def options(self) -> dict[str, Any]:
        return {"linear_before_reset": 1}


class LSTM(_Recurrent):
    """Long short-term memory. (T, N, C) → (T, N, directions · hidden_size).

    Its gates are stored as input, forget, cell, output.
    """

    gate_order = (0, 3, 1, 2)
