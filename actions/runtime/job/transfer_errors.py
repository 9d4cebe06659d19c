"""Tells the errors of a transfer that may pass from those that will not."""

import re
from typing import Optional

from .failure import STAGE_OUT_FORBIDDEN, TOO_MUCH_OUTPUT, Failure

# What servers and copy commands say. Each has a space, which no LFN has.
_LASTING = {
    TOO_MUCH_OUTPUT: r"quota exceeded|no space left|not have enough space|pools are full|(http|code) 507\b",
    STAGE_OUT_FORBIDDEN: r"permission (denied|refused)|operation not permitted|(http|code) 40[13]\b",
}


class Passing(Failure):
    """The transfer is worth another try."""


def lasting_code(text: str) -> Optional[int]:
    """Return the job's exit code, if these words tell of an error that another try would meet again."""
    return next((code for code, words in _LASTING.items() if re.search(words, text, re.IGNORECASE)), None)
