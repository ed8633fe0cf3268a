"""The layers that networks are built from, with Gluon's names, arguments and defaults."""

from workbench.nn import init
from workbench.nn.activations import PReLU, SiLU
from workbench.nn.attention import MultiHeadAttention, PositionalEncoding
from workbench.nn.blocks import Residual, Sequential, TransformerEncoderBlock
from workbench.nn.merging import Multiply
from workbench.nn.normalization import GroupNorm, InstanceNorm, RMSNorm
from workbench.nn.pooling import AdaptiveAvgPool1D, AdaptiveAvgPool2D, AdaptiveAvgPool3D, AdaptiveMaxPool1D, AdaptiveMaxPool2D, AdaptiveMaxPool3D
from workbench.nn.resampling import Pad, PixelShuffle, Upsample
from workbench.nn.activations import (
    ELU,
    GELU,
    SELU,
    Activation,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    Softmax,
    Softplus,
    Softsign,
    Swish,
    Tanh,
)
from workbench.nn.convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
)
from workbench.nn.dense import Dense, Dropout, Embedding
from workbench.nn.function import Lambda
from workbench.nn.losses import (
    BinaryCrossEntropyLoss,
    CrossEntropyLoss,
    HuberLoss,
    KLDivLoss,
    MAELoss,
    MSELoss,
)
from workbench.nn.merging import Add, Concat
from workbench.nn.normalization import BatchNorm, LayerNorm
from workbench.nn.pooling import (
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool1D,
    GlobalAvgPool2D,
    GlobalAvgPool3D,
    GlobalMaxPool1D,
    GlobalMaxPool2D,
    GlobalMaxPool3D,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)
from workbench.nn.raw import Op
from workbench.nn.recurrent import GRU, LSTM, RNN
from workbench.nn.sequences import SequenceLast, SequenceMask, SequenceReverse
from workbench.nn.shapes import Flatten, Reshape, Slice, Transpose

__all__ = ["PReLU","SiLU","MultiHeadAttention","PositionalEncoding","Residual","Sequential","TransformerEncoderBlock","Multiply","GroupNorm","InstanceNorm","RMSNorm","AdaptiveAvgPool1D","AdaptiveAvgPool2D","AdaptiveAvgPool3D","AdaptiveMaxPool1D","AdaptiveMaxPool2D","AdaptiveMaxPool3D","Pad","PixelShuffle","Upsample",
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "SELU",
    "Activation",
    "Add",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "BinaryCrossEntropyLoss",
    "Concat",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "CrossEntropyLoss",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalAvgPool3D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPool3D",
    "HuberLoss",
    "KLDivLoss",
    "Lambda",
    "LayerNorm",
    "LeakyReLU",
    "LogSoftmax",
    "MAELoss",
    "MSELoss",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "Op",
    "ReLU",
    "Reshape",
    "SequenceLast",
    "SequenceMask",
    "SequenceReverse",
    "Sigmoid",
    "Slice",
    "Softmax",
    "Softplus",
    "Softsign",
    "Swish",
    "Tanh",
    "Transpose",
    "init",
]
