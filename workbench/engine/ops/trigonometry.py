"""Circular and hyperbolic functions."""

from workbench.engine.devices import Array, xp
from workbench.engine.registry import primitive


@primitive([lambda dy, y, x: dy * xp.cos(x)])
def sin(x: Array) -> Array:
    return xp.sin(x)


@primitive([lambda dy, y, x: -dy * xp.sin(x)])
def cos(x: Array) -> Array:
    return xp.cos(x)


@primitive([lambda dy, y, x: dy * (1 + y * y)])
def tan(x: Array) -> Array:
    return xp.tan(x)


@primitive([lambda dy, y, x: dy / xp.sqrt(1 - x * x)])
def asin(x: Array) -> Array:
    return xp.arcsin(x)


@primitive([lambda dy, y, x: -dy / xp.sqrt(1 - x * x)])
def acos(x: Array) -> Array:
    return xp.arccos(x)


@primitive([lambda dy, y, x: dy / (1 + x * x)])
def atan(x: Array) -> Array:
    return xp.arctan(x)


@primitive([lambda dy, y, x: dy * xp.cosh(x)])
def sinh(x: Array) -> Array:
    return xp.sinh(x)


@primitive([lambda dy, y, x: dy * xp.sinh(x)])
def cosh(x: Array) -> Array:
    return xp.cosh(x)


@primitive([lambda dy, y, x: dy * (1 - y * y)])
def tanh(x: Array) -> Array:
    return xp.tanh(x)


@primitive([lambda dy, y, x: dy / xp.sqrt(x * x + 1)])
def asinh(x: Array) -> Array:
    return xp.arcsinh(x)


@primitive([lambda dy, y, x: dy / xp.sqrt(x * x - 1)])
def acosh(x: Array) -> Array:
    return xp.arccosh(x)


@primitive([lambda dy, y, x: dy / (1 - x * x)])
def atanh(x: Array) -> Array:
    return xp.arctanh(x)
