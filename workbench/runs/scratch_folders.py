"""A throwaway copy of a report's folder, where its script can run without changing any file."""

import contextlib
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

_MOST_UNNAMED_BYTES = 256 * 2**20  # since the folder may be a whole project, with its data sets
_LEAST_COST = 2**16  # of a file or a folder, so that their number has a limit too


@contextlib.contextmanager
def scratch_copy(folder: Path, code: str) -> Iterator[Path]:
    """Yields a copy of what `code` names in `folder`, and of the rest as far as it is small."""
    folder = folder.resolve()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # As deep as the original, so that a path through ".." stays inside too.
        (copy := Path(scratch, *"_" * len(folder.parts))).mkdir(parents=True)
        entries = set(folder.iterdir())
        named = {x for x in entries if re.search(rf"(?<![\w.]){re.escape(x.name)}(?![\w.])", code)}
        _copy(named, copy, shutil.disk_usage(scratch).free // 2)
        _copy(entries - named, copy, _MOST_UNNAMED_BYTES)
        yield copy


def _copy(entries: set[Path], folder: Path, room: int) -> None:
    """Copies `entries` into `folder`, the shallowest first. A link becomes what it leads to."""
    pending = deque((x, folder, {folder.resolve()}) for x in sorted(entries))
    while pending and room >= _LEAST_COST:
        source, target, above = pending.popleft()
        with contextlib.suppress(OSError):  # the script could not read it either
            if source.is_file() and (cost := max(os.path.getsize(source), _LEAST_COST)) <= room:
                room -= cost
                shutil.copy2(source, target)
            elif source.is_dir() and (real := source.resolve()) not in above:
                room -= _LEAST_COST
                (inner := target / source.name).mkdir()
                pending += ((x, inner, above | {real}) for x in source.iterdir())
