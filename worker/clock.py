"""The time by which lives, deletions and due steps are decided."""

import time


def now() -> float:
    return time.time()
