"""Front ends: the services that hand us tasks."""

from abc import ABC, abstractmethod
from typing import Any

from worker.contracts.base import Plugin


class FrontEnd(Plugin, ABC):
    @abstractmethod
    def receive(self, record: dict[str, Any], request_id: str | None) -> str:
        """Act on a pushed task record, and say in a few words what was done. Must be safe to repeat."""
