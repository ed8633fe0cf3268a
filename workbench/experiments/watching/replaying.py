"""Makes a Pass's calls again on copies, unseen by the user's modules, hooks and generators."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from workbench.backends.torch.child.structures import tensors_in
from workbench.experiments.watching import device_state
from workbench.experiments.watching.passes import Pass
from workbench.record.steps import Step


class CannotReplay(Exception):
    """A value is needed that was neither kept nor can be computed again."""


@dataclass
class Replay:
    live: dict[str, Any] = field(default_factory=dict)  # with their graph
    values: dict[str, Any] = field(default_factory=dict)  # as they were when they were made
    gradients: dict[str, Any] = field(default_factory=dict)

    def backward(self, objective: Any) -> dict[str, Any]:
        """Returns the gradients of this objective alone."""
        self.gradients.clear()
        if objective.requires_grad:
            with torch.enable_grad():
                objective.sum().backward(retain_graph=True)
        return dict(self.gradients)

    def keep(self, name: str, tensor: Any, may_change: bool) -> None:
        self.live[name] = tensor
        self.values[name] = tensor.detach().clone() if may_change else tensor.detach()
        if tensor.requires_grad:
            gradients = self.gradients
            tensor.register_hook(lambda x: None if x is None else gradients.update({name: x}))


def steps_for(calls: Pass, ends: Sequence[str], keeps_data: bool = False) -> list[Step]:
    """Those that lead to these values. Unless `keeps_data`, the data is taken as it came out of
    whatever prepared it."""
    needed, found = set(ends), []
    for step in reversed(calls.steps.values()):
        is_write = step.calls[0].is_in_place and step.reads[0] not in calls.weights
        if needed.isdisjoint(step.outputs) and not (is_write and _aliases(calls, step) & needed):
            continue
        entry = calls.entries[step.name]
        is_data = not (keeps_data or entry.visit or step.activation in calls.modelled)
        is_given = entry.function is None or _is_drawn(step) or _changes_a_leaf(calls, step)
        if is_given or (is_data and all(calls.values(x) is not None for x in step.outputs)):
            continue
        needed.update(calls.operands[step.name].values())
        found.append(step)
    return found[::-1]


def _is_drawn(step: Step) -> bool:
    return step.traits.is_random or step.calls[0].keywords.get("generator") is not None


def _changes_a_leaf(calls: Pass, step: Step) -> bool:
    """Then the values that it started from are gone."""
    return step.calls[0].is_in_place and step.reads[0] not in calls.producers


def _aliases(calls: Pass, write: Step) -> set[str]:
    found, name = set(), write.reads[0]
    while (step := calls.producers.get(name)) and (step.traits.moves or step.traits.selects):
        found.add(name := step.reads[0])
    return found


def replay(
    calls: Pass,
    steps: Sequence[Step],
    changed: Mapping[str, Any] | None = None,
    has_gradients: bool = True,
    is_skipped: Callable[[Step], bool] | None = None,
) -> Replay:
    """`changed` has other values for what enters. A skipped step hands its first operand on."""
    made, changed = Replay(), changed or {}
    has_writes = any(step.calls[0].is_in_place for step in steps)

    def operand(name: str) -> Any:
        if name not in made.live:
            logged = calls.tensors[name]
            given = changed.get(name, calls.log.real(logged))
            if given is None:
                raise CannotReplay(name)
            is_safe = isinstance(given, torch.nn.Parameter) and name not in calls.overwritten
            leaf = given.detach() if is_safe else given.detach().clone()
            if has_gradients and changed.get(name, logged).requires_grad:
                with torch.enable_grad():
                    leaf = leaf.requires_grad_() if is_safe else leaf.requires_grad_().clone()
            made.keep(name, leaf, has_writes and not is_safe)
        return made.live[name]

    with _apart():
        for step in steps:
            entry, names = calls.entries[step.name], calls.operands[step.name]
            given = entry.args, entry.kwargs
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x, names=names: operand(names[id(x)]), given
            )
            if entry.random_state:
                device_state.set_random_state(*entry.random_state)
            is_tracked = has_gradients and bool(entry.has_gradients)
            # cuDNN's RNN has no backward pass in evaluation mode, and a check may need one.
            avoids_cudnn = is_tracked and step.traits.recurs and calls.is_evaluated(step)
            with (
                torch.set_grad_enabled(is_tracked),
                device_state.autocast_as(entry.autocast),
                device_state.without_cudnn() if avoids_cudnn else contextlib.nullcontext(),
            ):
                skips = is_skipped and is_skipped(step)
                result = args[0] * 1 if skips else entry.function(*args, **kwargs)
            results = tensors_in(args[0] if result is None else result)
            for name, tensor in zip(step.outputs, results, strict=False):
                made.keep(name, tensor, has_writes)
    return made


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    with (
        device_state.random_states_kept(),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
