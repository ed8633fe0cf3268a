"""Networks to start from, each with the input that shows it best."""

from collections.abc import Callable

from workbench import nn
from workbench.graph.network import Network, Sequential
from workbench.graph.values import Input

Template = tuple[str, Callable[[], Network]]

TEMPLATES: dict[str, Template] = {
    "MLP": ("random", lambda: Sequential(
        Input("x", (16, 8)),
        nn.Dense(32, "relu", name="hidden1"),
        nn.Dense(32, "relu", name="hidden2"),
        nn.Dense(4, name="scores"),
        nn.Softmax(name="classes"),
    )),
    "CNN": ("sample:digit", lambda: Sequential(
        Input("image", (None, 1, 28, 28)),
        nn.Conv2D(8, 3, activation="relu", name="conv1"),
        nn.MaxPool2D(name="pool1"),
        nn.Conv2D(16, 3, activation="relu", name="conv2"),
        nn.MaxPool2D(name="pool2"),
        nn.Dense(10, name="scores"),
    )),
    "LSTM": ("random", lambda: Sequential(
        Input("tokens", (None, 20), "int64"),
        nn.Embedding(100, 16, name="embed"),
        nn.LSTM(32, layout="NTC", name="lstm"),
        nn.SequenceLast(axis=1, name="last"),
        nn.Dense(2, name="scores"),
    )),
    "Autoencoder": ("sample:photograph", lambda: Sequential(
        Input("image", (None, 3, 64, 64)),
        nn.Conv2D(8, 4, 2, 1, activation="relu", name="down1"),
        nn.Conv2D(16, 4, 2, 1, activation="relu", name="down2"),
        nn.Conv2DTranspose(8, 4, 2, 1, activation="relu", name="up1"),
        nn.Conv2DTranspose(3, 4, 2, 1, activation="sigmoid", name="up2"),
        init=nn.init.He(),
    )),
    "Transformer": ("random", lambda: Sequential(
        Input("tokens", (None, 16), "int64"),
        nn.Embedding(100, 32, name="embed"),
        nn.PositionalEncoding(name="positions"),
        nn.TransformerEncoderBlock(4, name="block"),
        nn.Dense(100, flatten=False, name="scores"),
    )),
    "Point classifier": ("random", lambda: Sequential(
        Input("point", (None, 2)),
        nn.Dense(32, "relu", name="hidden1"),
        nn.Dense(32, "relu", name="hidden2"),
        nn.Dense(2, name="scores"),
    )),
    "Digit classifier": ("sample:digit", lambda: Sequential(
        Input("image", (None, 1, 8, 8)),
        nn.Conv2D(16, 3, padding=1, activation="relu", name="conv1"),
        nn.Conv2D(32, 3, padding=1, activation="relu", name="conv2"),
        nn.MaxPool2D(name="pool"),
        nn.Dense(10, name="scores"),
    )),
    "Case 1: zeros into a transposed convolution": ("zeros", lambda: Sequential(
        Input("x", (None, 3, 7)),
        nn.Conv1DTranspose(3, 3, activation="relu", name="up"),
        init=nn.init.Normal(0.05),
    )),
    "Case 2: a ramp through a 3-D convolution": ("ramp", lambda: Sequential(
        Input("x", (2, 1, 2, 2, 3)),
        nn.Conv3D(2, (2, 2, 3), padding=1, name="conv"),
        init=nn.init.Uniform(0.01),
    )),
    "Case 3: the last step of an LSTM": ("random", lambda: Sequential(
        Input("x", (4, 6, 10)),
        nn.Transpose((2, 0, 1), name="time_first"),
        nn.Dropout(0.5, name="drop1"),
        nn.LSTM(128, bidirectional=True, name="lstm"),
        nn.BatchNorm(name="norm"),
        nn.SequenceLast(name="last"),
        nn.Dropout(0.5, name="drop2"),
        nn.Dense(2, name="scores"),
    )),
    "Case 4: LogSoftmax of an empty tensor": ("zeros", lambda: Sequential(
        Input("x", (4, 0, 5, 2)),
        nn.LogSoftmax(name="log_softmax"),
    )),
    "Case 5: pooling an uninitialised buffer": ("junk", lambda: Sequential(
        Input("x", (1, 3, 448, 448)),
        nn.MaxPool2D(2, name="pool"),
    )),
}  # fmt: skip
