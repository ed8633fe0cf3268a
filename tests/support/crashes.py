"""Networks that kill real frameworks today."""

import numpy as np

import workbench as wb
from workbench import nn


def empty_bias(depth=30, place=17):
    """ONNX Runtime 1.32 dies while optimising a LayerNormalization whose bias is named ""."""
    value, random = wb.Input("x", (4, 32)), np.random.default_rng(0)
    for at in range(depth):
        op_type = (
            "Relu"
            if at == place - 1
            else "Tanh"
            if at == place + 1
            else ("MatMul", "Relu", "Tanh")[at % 3]
        )
        if at == place:
            value = nn.Op("LayerNormalization", opset=17, name="norm")(
                value, np.ones(32, np.float32), None
            )
        else:
            weights = [random.normal(0, 0.3, (32, 32)).astype(np.float32)] * (op_type == "MatMul")
            value = nn.Op(op_type, opset=17, name=f"n{at}")(value, *weights)
    return wb.Network(value), random.standard_normal((4, 32), np.float32)


def no_steps():
    """MXNet 1.9.1 reads before its buffer when a sequence's length is 0."""
    x, lengths = wb.Input("x", (100, 128, 1024)), wb.Input("lengths", (128,))
    last = nn.SequenceLast(True, name="last")(nn.Tanh(name="before")(x), lengths)
    return wb.Network(nn.Dense(2, name="after")(last)), {
        "x": np.ones((100, 128, 1024), np.float32),
        "lengths": np.zeros(128, np.float32),
    }


def nan_grid():
    """PyTorch 2.13 dies in the backward pass of grid_sample, on a NaN grid with a border."""
    image, grid = wb.Input("image", (2, 3, 8, 8)), wb.Input("grid", (2, 4, 4, 2))
    sampled = nn.Op("GridSample", padding_mode="border", name="sample")(
        nn.Conv2D(3, 1, name="conv")(image), grid
    )
    data = {
        "image": np.ones((2, 3, 8, 8), np.float32),
        "grid": np.full((2, 4, 4, 2), np.nan, np.float32),
    }
    return wb.Network(nn.Dense(2, name="fc")(sampled)), data


def dilated_transpose():
    """MXNet 1.9.1 gets this wrong in float64, and without oneDNN."""
    layer = nn.Conv2DTranspose(4, 2, strides=2, dilation=2, name="up")
    net = wb.Sequential(
        wb.Input("x", (2, 3, 6, 6)),
        nn.Conv2D(4, 1, activation="tanh", name="conv"),
        layer,
        nn.Dense(3, name="fc"),
    )
    return net, np.random.default_rng(0).standard_normal((2, 3, 6, 6), np.float32)


def lstm_with_a_short_state():
    """PyTorch 2.13 does not check a packed batch against the initial state."""
    import torch

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Linear(8, 16)
            self.lstm = torch.nn.LSTM(16, 32, batch_first=True)

        def forward(self, x, lengths):
            packed = torch.nn.utils.rnn.pack_padded_sequence(self.embed(x), lengths, True)
            state = torch.zeros(1, 1, 32), torch.zeros(1, 1, 32)
            _, (last, _) = self.lstm(packed, state)
            return last

    torch.manual_seed(0)
    return Tagger(), (torch.randn(64, 10, 8), torch.full((64,), 10))


def warp_with_a_nan_grid():
    """The module that `nan_grid` stands for."""
    import torch

    class Warp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = torch.nn.Conv2d(3, 3, 1), torch.nn.Linear(48, 2)

        def forward(self, image, grid):
            features = self.conv(image).relu()
            warped = torch.nn.functional.grid_sample(features, grid, "bilinear", "border", False)
            return self.fc(warped.flatten(1))

    torch.manual_seed(0)
    grid = torch.rand(2, 4, 4, 2)
    grid[1, 2, 1] = torch.nan
    return Warp(), (torch.randn(2, 3, 8, 8), grid)


def given_a_stray_index():
    """The same as `sparse_with_a_stray_index`, with the sparse tensor as the input."""
    import torch

    indices, values = torch.tensor([[0, 1, 10**7], [1, 2, 3]]), torch.tensor([0.5, 1.0, 2.0])
    matrix = torch.sparse_coo_tensor(indices, values, (4, 4), check_invariants=False)
    return lambda matrix: matrix.coalesce().to_dense().sum(1), matrix


def sparse_with_a_stray_index():
    """PyTorch 2.13 does not check a sparse tensor's indices, and `to_dense` writes there."""
    import torch

    def adjacency(edges, weights):
        matrix = torch.sparse_coo_tensor(edges, weights.sigmoid(), (4, 4), check_invariants=False)
        return matrix.coalesce().to_dense().sum(1)

    return adjacency, (torch.tensor([[0, 1, 10**7], [1, 2, 3]]), torch.tensor([0.5, 1.0, 2.0]))
