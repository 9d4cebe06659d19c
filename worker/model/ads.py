"""Values on their way to and from HTCondor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Ad = dict[str, Any]
"""An ad that was read, with its values evaluated."""


@dataclass(frozen=True)
class Expr:
    """An expression, written as it is. Never make one of a user's text: see worker.condor.extra_jdl."""

    text: str


Scalar = str | bool | int | float | Expr
Value = Scalar | Sequence[Scalar]
"""What an ad can be given: text, a number, a boolean, an Expr, or a list of those."""
SubmitCommands = Mapping[str, Value | None]
"""Submit commands. "MY.Name" is a job attribute; None leaves the command out."""
