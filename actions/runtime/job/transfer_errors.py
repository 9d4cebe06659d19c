"""Tells a transfer's transient errors from its permanent ones."""

import re
from typing import Optional

from .failure import STAGE_OUT_FORBIDDEN, TOO_MUCH_OUTPUT, Failure

# What servers and copy commands say of permanent errors. Each phrase has a space, so no LFN can match it.
_PERMANENT = {
    TOO_MUCH_OUTPUT: r"quota exceeded|no space left|not have enough space|pools are full|(http|code) 507\b",
    STAGE_OUT_FORBIDDEN: r"permission (denied|refused)|operation not permitted|(http|code) 40[13]\b",
}


class Passing(Failure):
    """The transfer is worth another try."""


def lasting_code(text: str) -> Optional[int]:
    """Return the job's exit code if the text describes a permanent error, else None."""
    return next((code for code, words in _PERMANENT.items() if re.search(words, text, re.IGNORECASE)), None)
