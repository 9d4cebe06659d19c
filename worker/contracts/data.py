"""Data catalogues."""

from abc import ABC, abstractmethod

from worker.contracts.base import Plugin


class DataCatalog(Plugin, ABC):
    @abstractmethod
    def discover(self) -> None: ...
