"""For code that makes hundreds of thousands of small objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def in_bulk() -> Iterator[None]:
    """Pause the cycle collector, which would spend as long as the work itself to find no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if was_enabled and not gc.get_freeze_count():
            # Moves the new objects to the oldest generation, or the next collection would walk them all.
            gc.freeze()
            gc.unfreeze()
    finally:
        if was_enabled:
            gc.enable()
