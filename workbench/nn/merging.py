"""Layers that join several inputs."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import InitVar
from typing import ClassVar

from workbench.engine import dtypes
from workbench.graph.layer import Layer
from workbench.graph.lowering import Lowering
from workbench.graph.specs import Mismatch, Size, Spec
from workbench.nn.checks import axis_in


class _Merging(Layer):
    input_count = (2, math.inf)
    needs_floats = False

    def constant_type(self, position: int, inputs: Sequence[Spec | None]) -> dtypes.DType | None:
        return next((x.dtype for x in inputs if x), None)

    def require_one_type(self, inputs: Sequence[Spec]) -> None:
        for a, b in itertools.pairwise(inputs):
            if a.dtype != b.dtype:
                raise Mismatch(
                    f'needs inputs of one type, but "{a.name}" is {a.dtype} and "{b.name}" is '
                    f'{b.dtype}. Convert one with Op("CastLike").'
                )


def _common(sizes: Sequence[Size], inputs: Sequence[Spec], rule: str, remedy: str) -> Size:
    known = {size for size in sizes if isinstance(size, int)}
    if len(known) > 1:
        raise Mismatch(f"needs {rule}, but {' and '.join(map(str, inputs))}. {remedy}")
    return known.pop() if known else sizes[0] if len(set(sizes)) == 1 else None


class _Broadcasting(_Merging):
    op_type: ClassVar[str]

    def infer(self, *inputs: Spec) -> Spec:
        self.require_one_type(inputs)
        rule = "inputs of one shape, or shapes that broadcast"
        remedy = "Make the sizes agree, for example with a Dense or a 1×1 convolution."
        axes = itertools.zip_longest(*(x.sizes[::-1] for x in inputs), fillvalue=1)
        sizes = [_common([n for n in axis if n != 1] or [1], inputs, rule, remedy) for axis in axes]
        return inputs[0].shaped(sizes[::-1])

    def lower(self, g: Lowering, *inputs: Spec) -> str:
        return functools.reduce(functools.partial(g.op, self.op_type), (x.name for x in inputs))


class Add(_Broadcasting):
    """The sum of its inputs, which broadcast as in NumPy."""

    op_type = "Add"


class Multiply(_Broadcasting):
    """The product of its inputs, value by value. They broadcast as in NumPy."""

    op_type = "Mul"


class Concat(_Merging):
    """Joins its inputs along `axis`, which Gluon also calls `dim`."""

    axis: int = 1
    dim: InitVar[int | None] = None

    input_count = (1, math.inf)

    def __post_init__(self, dim: int | None) -> None:
        vars(self)["axis"] = self.axis if dim is None else dim
        super().__post_init__()

    def infer(self, *inputs: Spec) -> Spec:
        self.require_one_type(inputs)
        axis = axis_in(inputs[0], self.axis)
        rule = f"inputs that differ only on axis {axis}"
        remedy = "Choose the axis on which they differ, or make the other sizes agree."
        _common([x.rank for x in inputs], inputs, rule, remedy)
        sizes: list[Size] = []
        for index, column in enumerate(zip(*(x.sizes for x in inputs), strict=True)):
            if index != axis:
                sizes.append(_common(column, inputs, rule, remedy))
            else:
                sizes.append(sum(column) if all(isinstance(n, int) for n in column) else None)
        return inputs[0].shaped(sizes)

    def lower(self, g: Lowering, *inputs: Spec) -> str:
        return g.op("Concat", *inputs, axis=self.axis)
