"""For code that makes hundreds of thousands of small objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY = 20_000
"""Fewer new objects are left to the collector's own schedule."""
SKIPS_BEFORE_COLLECTING = 10

_skips = 0


@contextmanager
def in_bulk() -> Iterator[None]:
    """Pause the cycle collector, which would spend as long as the work itself to find no cycle."""
    if not gc.isenabled():  # whoever paused it, perhaps in another thread, starts it again
        yield
        return
    _catch_up()
    gc.disable()
    try:
        yield
        if gc.get_count()[0] > MANY and not gc.get_freeze_count():
            _skip_the_new_objects()
    finally:
        gc.enable()


def _skip_the_new_objects() -> None:
    """Move them to the oldest generation, or the next collection would walk them all."""
    global _skips
    gc.freeze()
    gc.unfreeze()
    _skips += 1


def _catch_up() -> None:
    """Collect now and then: each skip also moves garbage to the oldest generation, where it would stay."""
    global _skips
    if _skips >= SKIPS_BEFORE_COLLECTING:
        _skips = 0
        gc.collect()
