"""Polling, with deadlines generous enough for a busy machine."""

import time


def eventually(condition, what="", timeout=150):
    """Return the condition's first true value. The longer that takes, the less often it is tried."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"gave up waiting: {what() if callable(what) else what}"
        time.sleep(min(0.01 + waited / 5, 0.4))
    return value
