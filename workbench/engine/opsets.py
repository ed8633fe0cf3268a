"""Rewrites a node of an older opset in the terms of the newest one.

An attribute that later became an input needs nothing here when it kept its name: it binds to the
same parameter. This file has the changes of name, default and meaning.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.engine.nodes import Node
from workbench.engine.registry import OWN_DOMAIN


def _with(node: Node, **attributes: Any) -> Node:
    return replace(node, attributes={**node.attributes, **attributes})


def _flattening(node: Node) -> Node:
    """Before 13, these worked on all the axes from `axis` on."""
    attributes = {"operator": node.op_type, "axis": node.attributes.get("axis", 1)}
    return replace(node, op_type="OverTrailingAxes", domain=OWN_DOMAIN, attributes=attributes)


def _pad(node: Node) -> Node:
    attributes = dict(node.attributes)
    attributes["constant_value"] = attributes.pop("value", 0.0)
    return replace(node, attributes=attributes)


def _batch_normalization(node: Node) -> Node:
    """Before 14, asking for the statistics is what turned training on."""
    attributes = {key: value for key, value in node.attributes.items() if key != "spatial"}
    return _with(replace(node, attributes=attributes), training_mode=any(node.outputs[1:]))


# The opset that changed each operator, and how to rewrite a node from before it.
_UPGRADES: dict[str, tuple[int, Callable[[Node], Node]]] = {
    "BatchNormalization": (14, _batch_normalization),
    "Hardmax": (13, _flattening),
    "LogSoftmax": (13, _flattening),
    "Pad": (11, _pad),
    "Softmax": (13, _flattening),
}


def upgrade(node: Node) -> Node:
    if node.domain or node.op_type not in _UPGRADES:
        return node
    changed_in, rewrite = _UPGRADES[node.op_type]
    return rewrite(node) if node.opset < changed_in else node
