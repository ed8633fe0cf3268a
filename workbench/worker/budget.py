"""One memory budget for the tensors of all the runs in a kernel. The oldest run's go first."""

import itertools
import threading
import weakref
from typing import Any, Literal, TypeAlias

from workbench import memory

Role: TypeAlias = Literal["value", "pre_activation", "gradient", "preview"]
Key: TypeAlias = tuple[Role, str]


def size_of(value: Any) -> int:
    return sum(map(size_of, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)


class Tensors:
    """The tensors of one run. They can all be recomputed, so they may be dropped at any time."""

    def __init__(self) -> None:
        self.kept: dict[Key, Any] = {}
        self.was_dropped = False
        self._size = 0
        self.serial = next(_serials)

    def keep(self, tensors: dict[Key, Any]) -> None:
        budget = memory.recording_budget()
        with _lock:
            added = sum(size_of(value) for key, value in tensors.items() if key not in self.kept)
            if self._size + added > budget:
                self._drop()
            self.kept = self.kept | tensors
            self._size = sum(map(size_of, self.kept.values()))
            _holders.pop(self.serial, None)
            older = list(_holders.values())
            excess = self._size + sum(holder._size for holder in older) - budget
            for holder in older:
                if excess <= 0:
                    break
                excess -= holder._size
                holder._drop()
            _holders[self.serial] = self

    def _drop(self) -> None:
        self.was_dropped = self.was_dropped or bool(self.kept)
        self.kept, self._size = {}, 0
        _holders.pop(self.serial, None)


_serials = itertools.count()
_holders: weakref.WeakValueDictionary[int, Tensors] = weakref.WeakValueDictionary()
_lock = threading.Lock()
