"""What all plugins share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker.services import Services


class Plugin:
    """Made once per process, and used by several threads. Raise SettingsError here for bad settings."""

    def __init__(self, services: "Services") -> None:
        self.services = services
        self.settings = services.settings
