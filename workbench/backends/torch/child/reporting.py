"""Sends tensors and their gradients to the kernel."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

_NUMPYS_FLOATS = (torch.float16, torch.float32, torch.float64)
_LARGEST_DENSIFIED = 10**7


def array_of(tensor: Any) -> Any:
    """Floats that NumPy lacks become float32, which holds them exactly."""
    if tensor.is_meta:
        return np.zeros(0, np.float32)
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        is_whole = tensor.is_mkldnn or _can_be_densified(tensor)
        tensor = tensor.to_dense() if is_whole else tensor.to_sparse_coo().coalesce().values()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPYS_FLOATS:
        tensor = tensor.float()
    return tensor.contiguous().numpy(force=True)


def _can_be_densified(sparse: Any) -> bool:
    """PyTorch does not check a sparse tensor's indices, and `to_dense` writes where they point."""
    if sparse.numel() > _LARGEST_DENSIFIED:
        return False
    indices = sparse.to_sparse_coo()._indices()
    return all(((row >= 0) & (row < size)).all() for row, size in zip(indices, sparse.shape))


class Reporter:
    """`tools` are the functions that `backends/program.py` describes."""

    def __init__(self, tools: dict[str, Any]) -> None:
        self.send, self.enter, self.leave = tools["send"], tools["enter"], tools["leave"]
        self._keep = tools["keep"]
        self._is_in_backward = False  # as opposed to a gradient that the model itself asks for

    def keep(self, kind: str, name: str, tensor: Any, **facts: Any) -> dict[str, Any]:
        """Returns its summary."""
        dtype = "bfloat16" if tensor.dtype == torch.bfloat16 else None
        return self._keep(kind, name, array_of(tensor), dtype=dtype, **facts)

    def follow_gradient(self, name: str, tensor: Any, step: str | None) -> None:
        """`step` is the one whose backward pass comes next, if the tensor is its own work."""
        if not tensor.requires_grad:
            return
        try:
            node = tensor.grad_fn
        except RuntimeError:  # a view that was made and changed under no_grad, and so has none
            return
        if node is None:
            tensor.register_hook(functools.partial(self._on_gradient, name, step))
        else:  # PyTorch crashes if a view that has a hook of its own is assigned into
            place = tensor.output_nr
            node.register_prehook(lambda found: self._on_gradient(name, step, found[place]))

    def _on_gradient(self, name: str, step: str | None, gradient: Any) -> None:
        if self._is_in_backward:
            if gradient is not None:
                self.keep("gradient", name, gradient)
            if step is not None:
                self.enter(step, True)

    def backward(self, objectives: list[Any], leaves: dict[str, Any]) -> None:
        self._is_in_backward = True
        self.enter(None, True)
        backward(objectives)
        self.enter(None, True)
        for name, tensor in leaves.items():
            if tensor.is_leaf and tensor.grad is not None:
                self.keep("gradient", name, tensor.grad)


def backward(objectives: list[Any]) -> None:
    """Of their sum. It may depend on nothing, as when an output is cut off by `.data`."""
    totals = [y.sum() for y in objectives if y.requires_grad]
    if totals:
        torch.autograd.backward([y.real if y.is_complex() else y for y in totals])
