"""Polling, with deadlines generous enough for a busy machine."""

import time


def eventually(condition, what="", timeout=150):
    """Return the condition's first true value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting: {what() if callable(what) else what}"
        time.sleep(0.1)
    return value
