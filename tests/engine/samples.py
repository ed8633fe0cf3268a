"""One table of sample inputs for every operator. Adding an operator adds a row.

`f(…)` is a random float tensor whose gradient is checked. `N` is the axis that the test of empty
tensors sets to 0. Lists and numbers are fixed inputs: int64, or float32 if they hold a float.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx

N = "N"


@dataclass
class Random:
    shape: tuple
    low: float = -2
    high: float = 2
    dtype: object = None  # None: the float type under test

    def make(self, random, dtype, count):
        shape = [count if size == N else size for size in self.shape]
        values = np.asarray(random.uniform(self.low, self.high, shape))
        if self.dtype is object:
            return np.array([f"a {int(v * 2)}" for v in values.flat], object).reshape(shape)
        return (values > 0 if self.dtype is bool else values).astype(self.dtype or dtype)


@dataclass
class Sequence:
    items: list


@dataclass
class Sample:
    op_type: str
    inputs: tuple
    outputs: int = 1
    opset: int = onnx.defs.onnx_opset_version()
    attributes: dict = field(default_factory=dict)


SAMPLES = []


def row(names, *inputs, outputs=1, opset=Sample.opset, **attributes):
    SAMPLES.extend(Sample(name, inputs, outputs, opset, attributes) for name in names.split())


def f(*shape):
    return Random(shape)


def positive(*shape):
    return Random(shape, 0.5, 2)


def unit(*shape):
    return Random(shape, -0.9, 0.9)


def ints(*shape, high=3, low=0, dtype=np.int64):
    return Random(shape, low, high, dtype)


def bytes_(*shape):
    return ints(*shape, high=8, dtype=np.uint8)


def flags(*shape):
    return Random(shape, dtype=bool)


def words(*shape):
    return Random(shape, dtype=object)


def graph(text):
    return onnx.parser.parse_graph(text)


X, IMAGE, SCALE, ZERO = f(N, 3), f(N, 4, 5, 4), np.float32(0.5), np.uint8(1)

row("Abs Neg Exp Expm1 Erf Sin Cos Atan Sinh Cosh Tanh Asinh Sign Floor Ceil Round Identity", X)
row("Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Swish Mish", X)
row("Softplus Softsign Gelu Softmax LogSoftmax Hardmax Shrink LogCumSumExp IsNaN IsInf", X)
row("Gelu", X, approximate="tanh")
row("Softmax LogSoftmax Hardmax", IMAGE, opset=11, axis=2)
row("Sqrt Log Log1p Reciprocal", positive(N, 3))
row("Asin Acos Atanh Tan", unit(N, 3))
row("Acosh", Random((N, 3), 1.2, 3))
row("Add Sub Mul Max Min Sum Mean PRelu", X, f(3))
row("Div Mod", X, positive(3))
row("Mod", X, positive(3), fmod=1)
row("Pow", positive(N, 3), f(3))
row("Pow", X, 2)
row("SwiGLU GeGLU", X, f(N, 3))
row("Clip", X, Random((), -1, -0.5), positive())
row("Clip", X, opset=7, min=-1.0, max=1.0)
row("Equal Less LessOrEqual Greater GreaterOrEqual", X, f(3))
row("And Or Xor", flags(N, 3), flags(3))
row("Not", flags(N, 3))
row("BitwiseAnd BitwiseOr BitwiseXor", bytes_(N, 3), bytes_(3))
row("BitwiseNot", bytes_(N, 3))
row("BitShift", bytes_(N, 3), bytes_(3), direction="LEFT")
row("Where", flags(N, 3), X, f(3))

row("MatMul", f(N, 2, 3), f(3, 4))
row("MatMul", f(3), f(N, 3, 2))
row("MatMul", f(2, N), f(N))
row("Gemm", f(3, N), f(4, 3), f(4), transA=1, transB=1, alpha=0.5, beta=2.0)
row("Einsum", f(N, 2, 3), f(3, 4), equation="...ij,jk")
row("Einsum", f(N, 3, 3), f(2), equation="bii,k->b")
row("Det", f(N, 3, 3))
row("GroupedMatMul", X, f(3, 3, 2), ints(N, 2), f(3, 2))

row("Conv", IMAGE, f(2, 2, 3, 2), f(2), group=2, strides=[2, 1], pads=[1, 0, 2, 1])
row("ConvTranspose", f(N, 2, 3), f(2, 3, 2), f(3), strides=[2], dilations=[2], pads=[1, 0])
row("DeformConv", f(N, 2, 3, 3), f(2, 2, 2, 2), unit(N, 8, 2, 2), f(2), f(N, 4, 2, 2))
row("CausalConvWithState", f(N, 2, 4), f(2, 1, 3), f(2), f(N, 2, 2), outputs=2)
row("Col2Im", f(N, 8, 6), [3, 4], [2, 2])
row("MaxPool AveragePool LpPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
row("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2], auto_pad="SAME_UPPER")
row("GlobalAveragePool GlobalMaxPool GlobalLpPool MeanVarianceNormalization", IMAGE)
row("MaxUnpool", f(N, 1, 1), ints(N, 1, 1, high=50), kernel_shape=[50])
row("RoiAlign", f(2, 2, 4, 4), Random((N, 4), 1, 3, np.float32), ints(N, high=2), output_width=2)
row("RoiAlign", f(1, 2, 4, 4), [[0.3, 0, 3, 2.5]], [0], mode="max", opset=10)
row("MaxRoiPool", f(2, N, 4, 4), [[1, 0, 0, 3, 2.0]], pooled_shape=[2, 2])
row(
    "NonMaxSuppression",
    Random((1, N, 4), dtype=np.float32),
    Random((1, 2, N), dtype=np.float32),
    [2],
)
for mode in ("nearest", "linear", "cubic"):
    row("Resize", IMAGE, None, [1, 1, 1.5, 0.6], mode=mode)
    for padding in ("zeros", "border", "reflection"):
        row("GridSample", f(N, 2, 3, 4), f(N, 2, 2, 2), mode=mode, padding_mode=padding)
row("Upsample", IMAGE, [1, 1, 2, 2.0], opset=9, mode="linear")
row("AffineGrid", f(2, 2, 3), [2, 1, 3, 4])
row("AffineGrid", f(N, 2, 3), [2, 1, 3, 1], align_corners=1)

row("BatchNormalization", IMAGE, f(4), f(4), f(4), positive(4))
row("BatchNormalization", IMAGE, f(4), f(4), f(4), positive(4), outputs=3, training_mode=1)
row("InstanceNormalization LayerNormalization", IMAGE, f(4), f(4))
row("GroupNormalization", IMAGE, f(4), f(4), num_groups=2)
row("GroupNormalization", IMAGE, f(2), f(2), num_groups=2, opset=18)
row("RMSNormalization", X, f(3))
row("LpNormalization", X)
row("LpNormalization", X, p=1)
row("LRN", IMAGE, size=3, alpha=0.5)

row("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2", f(N, 3, 2), [1])
row("ReduceSumSquare ReduceLogSum ReduceLogSumExp", positive(N, 3), keepdims=0)
row("ArgMax ArgMin", X, axis=1)
row("CumSum CumProd", X, 1)
row("CumSum CumProd", X, 0, exclusive=1, reverse=1)
row("NegativeLogLikelihoodLoss", X, ints(N), positive(3), ignore_index=7)
row("SoftmaxCrossEntropyLoss", f(N, 3, 2), ints(N, 2), outputs=2, reduction="none")

for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    weights = unit(2, gates * 2, 3), unit(2, gates * 2, 2), unit(2, gates * 4)
    state = ints(N, low=1, high=4, dtype=np.int32), unit(2, N, 2)
    row(name, f(3, N, 3), *weights, *state, outputs=2, hidden_size=2, direction="bidirectional")
row("Attention", f(N, 4, 2, 3), f(N, 2, 3, 3), f(N, 2, 3, 2), f(2, 3), is_causal=1, softcap=2.0)
row("RotaryEmbedding", f(N, 2, 3, 4), f(5, 2), f(5, 2), ints(N, 3), interleaved=1)
row(
    "LinearAttention",
    *(unit(N, 3, 4), unit(N, 3, 4), unit(N, 3, 4), None, unit(N, 3, 2), unit(N, 3, 2)),
    outputs=2,
    q_num_heads=2,
    kv_num_heads=2,
)

row("Shape Size Flatten Transpose EyeLike NonZero Trilu", X)
row("Reshape", IMAGE, [0, -1, 2])
row("Squeeze", f(N, 1, 3), [1])
row("Unsqueeze", X, [-1, 0])
row("Expand", X, [2, 1, 1])
row("Tile", X, [2, 3])
row("Concat", X, f(N, 2), axis=1)
row("Split", X, [1, 2], outputs=2, axis=1)
row("Slice", IMAGE, [-1, 1], [0, 9], [2, 1], [-2, 1])
row("DepthToSpace", IMAGE, blocksize=2)
row("SpaceToDepth", f(N, 2, 4, 2), blocksize=2)
row("CenterCropPad", IMAGE, [2, 7], axes=[2, 3])
row("Pad", X, [0, 2, 0, -1], f())
for mode in ("edge", "reflect", "wrap"):
    row("Pad", X, [0, 2, 0, 1], mode=mode)
row("Gather", X, [[0, -1], [2, 2]], axis=1)
row("GatherElements", X, ints(N, 4), axis=1)
row("GatherND", f(3, 3, 2), ints(N, 2))
row("ReverseSequence", f(3, N, 2), ints(N, high=4))
row("Compress", X, np.array([True, False, True]), axis=1)
row("OneHot", ints(N), 3, f(2))
row("TopK", X, [2], outputs=2)
row("Unique", X, outputs=4)
row("Scatter", X, ints(N, 1), f(N, 1), axis=1, opset=9)
for reduction in ("add", "mul", "max", "min", "mean"):
    row("ScatterElements", X, ints(N, 4), f(N, 4), axis=1, reduction=reduction)
row("ScatterND", f(3, N), [[2], [0]], f(2, N))
row("TensorScatter", f(N, 4, 2), f(N, 2, 2), ints(N))

row("DFT", f(N, 5, 2))
row("DFT", f(N, 5, 1), 6, onesided=1)
row("DFT", f(N, 3, 2), onesided=1, inverse=1)
row("STFT", f(N, 8, 1), 2, f(4))
row("HannWindow HammingWindow BlackmanWindow", 5)
row("MelWeightMatrix", 4, 16, 8000, 0.0, 4000.0)

row("Cast", X, to=onnx.TensorProto.DOUBLE)
row("CastLike", X, f(1))
row("BitCast", bytes_(N, 3), to=onnx.TensorProto.INT8)
row("QuantizeLinear", X, SCALE, ZERO)
row("DequantizeLinear", bytes_(N, 3), f(3), bytes_(3))
row("DynamicQuantizeLinear", Random((N, 3), dtype=np.float32), outputs=3)
row("MatMulInteger", bytes_(N, 3), bytes_(3, 2), ZERO, ZERO)
row("ConvInteger", bytes_(N, 2, 4), bytes_(2, 2, 2), ZERO)
row("QLinearMatMul", bytes_(N, 3), SCALE, ZERO, bytes_(3, 2), SCALE, ZERO, SCALE, ZERO)
row("QLinearConv", bytes_(N, 2, 4), SCALE, ZERO, bytes_(2, 2, 2), SCALE, ZERO, SCALE, ZERO)
row("DequantizePacked", bytes_(18), format="gguf:q4_0", shape=[32])
row("Pack", bytes_(N, 4), bits=4)
row("Unpack", bytes_(N, 2), 4, bits=4)

row("Constant", value_floats=[1.0, 2.0])
row("ConstantOfShape", [2, 0])
row("Range", 0.0, 3.0, 0.5)
row("RandomNormal RandomUniform", shape=[2, 3])
row("RandomNormalLike RandomUniformLike Multinomial", X)
row("Bernoulli", Random((N, 3), 0, 1))
row("Dropout", X, 0.5, np.array(True), outputs=2)

row("StringConcat", words(N), words(1))
row("StringSplit", words(N), outputs=2)
row("StringNormalizer", words(N), case_change_action="UPPER")
row("RegexFullMatch", words(N), pattern=r"a \d")
row("ImageDecoder", bytes_(N))
row(
    "TfIdfVectorizer",
    ints(N, 4),
    mode="TF",
    **{"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0},
    **{"ngram_counts": [0], "ngram_indexes": [0, 1], "pool_int64s": [1, 2]},
)

ITEMS = Sequence([X, f(N, 3)])
row("SequenceEmpty")
row("SequenceConstruct", X, f(2))
row("SequenceLength SequenceErase", ITEMS)
row("SequenceAt", ITEMS, -1)
row("SequenceInsert", ITEMS, X, 1)
row("ConcatFromSequence", ITEMS, axis=-1, new_axis=1)
row("SplitToSequence", X, axis=1, keepdims=0)
row("Optional OptionalGetElement OptionalHasElement", X)
row("SequenceMap", ITEMS, f(3), body=graph("g (a, b) => (c) { c = Mul (a, b) }"))
row(
    "If",
    np.array(False),
    then_branch=graph("g () => (y) { y = Neg (outer) }"),
    else_branch=graph("g () => (y) { y = Sin (outer) }"),
)
row(
    "Loop",
    *(3, None, X),
    outputs=2,
    body=graph("g (i, go, a) => (go, b, c) { b = Sin (a)  c = Mul (a, b) }"),
)
STEP = graph("g (total, x) => (next, float[3] y) { next = Add (total, x)  y = Sin (next) }")
row("Scan", f(3), X, outputs=2, num_scan_inputs=1, scan_output_directions=[1], body=STEP)
row("Scan", [2, 3], f(2, 3), f(2, 3, 3), outputs=2, num_scan_inputs=1, opset=8, body=STEP)
