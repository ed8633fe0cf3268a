"""Initialisers: how parameters start out. Names, arguments and defaults are Gluon's."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from workbench.engine.devices import HostArray
from workbench.graph.arguments import Magnitude
from workbench.graph.layer import Initializer
from workbench.graph.specs import Mismatch

__all__ = ["Constant", "He", "Normal", "One", "Uniform", "Xavier", "Zero"]

_Shape = tuple[int, ...]
_Fan = Literal["avg", "in", "out"]


class Zero(Initializer):
    """Every value is 0."""

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        return np.zeros(shape, np.float32)


class One(Initializer):
    """Every value is 1."""

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        return np.ones(shape, np.float32)


class Constant(Initializer):
    """Every value is `value`: a number, or an array that broadcasts to the parameter."""

    value: Any

    def wrong_argument(self) -> str | None:
        try:
            numeric = np.asarray(self.value).dtype.kind in "biuf"
        except ValueError:
            numeric = False
        return None if numeric else "needs a number, or an array of numbers."

    def check(self, name: str, shape: _Shape) -> None:
        given = np.shape(self.value)
        pairs = zip(reversed(given), reversed(shape), strict=False)
        if len(given) > len(shape) or any(size not in (1, needed) for size, needed in pairs):
            raise Mismatch(
                f"needs a {name} of shape {shape}, but its Constant has shape {given}. "
                "Give a number, or an array of that shape."
            )

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        return np.broadcast_to(self.value, shape)


class Uniform(Initializer):
    """Uniform between -scale and scale."""

    scale: Magnitude = 0.07

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        values = random.random(shape, np.float32)
        values -= 0.5
        values *= 2 * self.scale
        return values


class Normal(Initializer):
    """Normal, with mean 0 and standard deviation sigma."""

    sigma: Magnitude = 0.01

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        values = random.standard_normal(shape, np.float32)
        values *= self.sigma
        return values


class Xavier(Initializer):
    """Uniform or normal at the scale sqrt(magnitude / fan), which keeps a signal's size.

    The fan is a unit's number of inputs, its number of outputs, or their average.
    """

    rnd_type: Literal["uniform", "gaussian"] = "uniform"
    factor_type: _Fan = "avg"
    magnitude: Magnitude = 3

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        outputs, inputs = shape[:2] if len(shape) > 1 else shape * 2
        units = {"in": inputs, "out": outputs, "avg": (inputs + outputs) / 2}[self.factor_type]
        scale = math.sqrt(self.magnitude / max(units * math.prod(shape[2:]), 1))
        return (Uniform if self.rnd_type == "uniform" else Normal)(scale).draw(shape, random)


class He(Initializer):
    """Normal with variance 2 / ((1 + slope²) · fan), which keeps a signal's size through ReLUs."""

    factor_type: _Fan = "in"
    slope: float = 0.0

    def draw(self, shape: _Shape, random: np.random.Generator) -> HostArray:
        return Xavier("gaussian", self.factor_type, 2 / (1 + self.slope**2)).draw(shape, random)
