"""What all plugins share."""

from collections.abc import Iterable

from worker.contracts.findings import Finding
from worker.contracts.services import Services


class Plugin:
    """The base of plugins, with `settings` and `services`.

    Made once per process, and used by several threads. Raise SettingsError in __init__ for bad settings.
    """

    def __init__(self, services: Services) -> None:
        self.services = services
        self.settings = services.settings

    def findings(self) -> Iterable[Finding]:
        """Return the plugin's checks for `taskworker doctor`, which asks each plugin that the settings
        use."""
        return ()
