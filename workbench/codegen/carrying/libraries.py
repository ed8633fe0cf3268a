"""Tells what an installed library can supply from what is the user's own."""

import contextlib
import importlib
import io
import operator
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from workbench.base.pickling import Call, place_of_sentinel
from workbench.base.user_modules import is_installed_file, is_users


def is_library(module: ModuleType | None) -> bool:
    name = getattr(module, "__name__", "__main__")
    is_imported = name != "__main__" and sys.modules.get(name) is module
    # A folder without an __init__.py has a path and no file.
    folders = [] if getattr(module, "__file__", None) else [*getattr(module, "__path__", ())]
    is_users_folder = bool(folders) and not any(map(is_installed_file, folders))
    return is_imported and not is_users(module) and not is_users_folder


def place_in_library(value: Any) -> tuple[str, str] | None:
    """The module and the dotted name by which it can be imported."""
    home = getattr(value, "__module__", None)
    module = sys.modules.get(home) if isinstance(home, str) else None
    for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        with contextlib.suppress(AttributeError):
            if module and isinstance(name, str) and operator.attrgetter(name)(module) is value:
                return (module.__name__, name) if is_library(module) else None
    return None


class _LibraryPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type | FunctionType) and not is_library(
            sys.modules.get(thing.__module__)
        ):
            raise pickle.PicklingError
        if place := place_of_sentinel(thing):
            return getattr, (Call(importlib.import_module, place[0].__name__), place[1])
        return NotImplemented


def library_pickle(value: Any) -> bytes | None:
    """Its pickle, if loading that needs none of the user's code."""
    stream = io.BytesIO()
    try:
        _LibraryPickler(stream, protocol=4).dump(value)
    except Exception:  # an object may raise anything when it is pickled
        return None
    return stream.getvalue()
