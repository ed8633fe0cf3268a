"""Layers that join several inputs."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

from workbench.engine import dtypes
from workbench.graph.arguments import plain
from workbench.graph.layer import Layer
from workbench.graph.lowering import Lowering
from workbench.graph.specs import Mismatch, Shape, Size, Spec, conflict
from workbench.nn import remedies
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


def _common(sizes: Sequence[Size]) -> Size:
    known = [size for size in sizes if isinstance(size, int)]
    return known[0] if known else sizes[0] if len(set(sizes)) == 1 else None


def _broadcast(shapes: Sequence[Shape]) -> list[Size]:
    axes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return [_common([n for n in axis if n != 1] or [1]) for axis in axes][::-1]


def _of_each_shape(inputs: Sequence[Spec]) -> list[Spec]:
    return list({x.shape: x for x in inputs}.values())


def _mismatch(rule: str, a: Spec, b: Spec, remedy: str) -> Mismatch:
    return Mismatch(f"needs {rule}, but {a} and {b}. {remedy}")


def _require_broadcast(a: Spec, b: Spec) -> None:
    from_end = [
        axis
        for axis in range(-min(a.rank, b.rank), 0)
        if conflict(a.sizes[axis], b.sizes[axis]) and 1 not in (a.sizes[axis], b.sizes[axis])
    ]
    if not from_end:
        return
    if a.rank == b.rank:
        remedy = remedies.for_sizes(a, b, [a.rank + axis for axis in from_end])
    elif min(a.rank, b.rank) == 1:
        remedy = "A vector lines up with the last axis. Give it that size, or Reshape it."
    else:
        remedy = remedies.for_ranks(a, b, broadcasts=True)
    raise _mismatch("inputs of one shape, or shapes that broadcast", a, b, remedy)


def _require_joinable(a: Spec, b: Spec, axis: int) -> None:
    rule = f"inputs that differ only on axis {axis}"
    if a.rank != b.rank:
        raise _mismatch(rule, a, b, remedies.for_ranks(a, b, broadcasts=False))
    differing = [index for index in range(a.rank) if conflict(a.sizes[index], b.sizes[index])]
    if others := [index for index in differing if index != axis]:
        remedy = remedies.for_sizes(a, b, others)
        if len(differing) == 1:
            remedy += f" To join them as they are, set axis={differing[0]}."
        raise _mismatch(rule, a, b, remedy)


class _Broadcasting(_Merging):
    op_type: ClassVar[str]

    def infer(self, *inputs: Spec) -> Spec:
        self.require_one_type(inputs)
        for a, b in itertools.combinations(_of_each_shape(inputs), 2):
            _require_broadcast(a, b)
        return inputs[0].shaped(_broadcast([x.sizes for x in inputs]))

    def lower(self, g: Lowering, *inputs: Spec) -> str:
        return functools.reduce(functools.partial(g.op, self.op_type), (x.name for x in inputs))


class Add(_Broadcasting):
    """The sum of its inputs: `a + b`. They broadcast as in NumPy."""

    op_type = "Add"


class Multiply(_Broadcasting):
    """The product of its inputs, value by value: `a * b`. They broadcast as in NumPy."""

    op_type = "Mul"


class Subtract(_Broadcasting):
    """Its first input minus its second: `a - b`. They broadcast as in NumPy."""

    input_count = (2, 2)
    op_type = "Sub"


class Divide(_Broadcasting):
    """Its first input divided by its second: `a / b`. They broadcast as in NumPy."""

    input_count = (2, 2)
    needs_floats = True
    op_type = "Div"

    @property
    def input_names(self) -> Sequence[str]:
        return "input", "divisor"


class Power(_Broadcasting):
    """Its first input to the power of its second: `a ** b`. They broadcast as in NumPy."""

    input_count = (2, 2)
    needs_floats = True
    op_type = "Pow"

    @property
    def input_names(self) -> Sequence[str]:
        return "input", "exponent"


class MatMul(_Merging):
    """The matrix product `a @ b`, as in NumPy. (…, n, k) and (…, k, m) → (…, n, m)."""

    input_count = (2, 2)
    needs_floats = True

    def infer(self, left: Spec, right: Spec) -> Spec:
        self.require_one_type([left, right])
        if not left.rank or not right.rank:
            raise _mismatch("inputs with at least one axis", left, right, "Use * for a number.")
        if conflict(left.sizes[-1], right.sizes[-min(right.rank, 2)]):
            rule = "as many columns in its first input as rows in its second"
            raise _mismatch(rule, left, right, "Transpose one, or change its size.")
        stacks = [x.sizes[:-2] for x in (left, right)]
        pairs = zip(*(sizes[::-1] for sizes in stacks), strict=False)
        if any(conflict(a, b) and 1 not in (a, b) for a, b in pairs):
            rule = "inputs whose axes before the last two broadcast"
            raise _mismatch(rule, left, right, "Give both the same number of matrices.")
        columns = right.sizes[-1:] if right.rank > 1 else ()
        return left.shaped([*_broadcast(stacks), *left.sizes[-2:-1], *columns])

    def lower(self, g: Lowering, left: Spec, right: Spec) -> str:
        return g.op("MatMul", left, right)


class Concat(_Merging):
    """Joins its inputs along `axis`, which Gluon also calls `dim`.

    axis: the axis along which they are joined. They must agree on all the others.
    dim: Gluon's other name for `axis`.
    """

    axis: int = 1

    input_count = (1, math.inf)

    def __init__(self, axis: int = 1, dim: int | None = None, *, name: str | None = None) -> None:
        vars(self).update(axis=plain(axis if dim is None else dim), name=plain(name))

    def infer(self, *inputs: Spec) -> Spec:
        self.require_one_type(inputs)
        axis = axis_in(inputs[0], self.axis)
        for a, b in itertools.combinations(_of_each_shape(inputs), 2):
            _require_joinable(a, b, axis)
        sizes: list[Size] = []
        for index, column in enumerate(zip(*(x.sizes for x in inputs), strict=True)):
            if index != axis:
                sizes.append(_common(column))
            else:
                sizes.append(sum(column) if all(isinstance(n, int) for n in column) else None)
        return inputs[0].shaped(sizes)

    def lower(self, g: Lowering, *inputs: Spec) -> str:
        return g.op("Concat", *inputs, axis=self.axis)
