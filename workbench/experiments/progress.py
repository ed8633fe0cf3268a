"""Shows how long work is going: in a notebook as a picture, and in a terminal as a bar."""

import sys
import time
from typing import Any

_TICK_SECONDS, _REDRAW_SECONDS = 0.1, 1.5


def is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def bar(**options: Any) -> Any:
    """One that stays silent unless stderr is a terminal."""
    from tqdm import tqdm

    return tqdm(disable=None, leave=False, **options)


def follow(training: Any) -> None:
    """Waits for its end. An interrupt stops it."""
    handle, drawn_at = None, time.monotonic()
    try:
        with bar(total=training.total_steps, unit="step") as meter:
            while not training.wait(_TICK_SECONDS):
                meter.set_postfix_str(
                    f"loss {training.losses[-1]:.3g}" if training.losses else "", False
                )
                meter.update(len(training.losses) - meter.n)
                if is_in_notebook() and time.monotonic() > drawn_at + _REDRAW_SECONDS:
                    handle = handle or sys.modules["IPython.display"].display("", display_id=True)
                    handle.update(training)
                    drawn_at = time.monotonic()
    except KeyboardInterrupt:
        training.stop()
        training.wait()
    if handle:
        handle.update({"text/plain": ""}, raw=True)
