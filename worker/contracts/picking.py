"""Schedd pickers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from worker.contracts.base import Plugin


@dataclass(frozen=True)
class Offer:
    """A schedd that is healthy and has room."""

    name: str
    ad: Mapping[str, Any]
    """The schedd's ad in the collector."""
    weight: float
    """Its weight in `schedds.weights`."""
    dags: int
    max_dags: int


@dataclass(frozen=True)
class Choice:
    """A picker's answer. The reason goes to the task's log."""

    name: str
    reason: str


class ScheddPicker(Plugin, ABC):
    """Chooses the schedd of a round."""

    @abstractmethod
    def pick(self, offers: Sequence[Offer], user: str) -> Choice:
        """Choose one of `offers`, which is never empty."""
