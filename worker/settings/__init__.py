"""The typed settings. worker.settings.loading reads them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.settings.whole import Settings as Settings
else:

    def __getattr__(name: str) -> object:
        """Load Settings on first use. It is built from the plugins' tables, which import this package."""
        if not name[0].isupper():
            raise AttributeError(name)
        return getattr(import_module("worker.settings.whole"), name)
