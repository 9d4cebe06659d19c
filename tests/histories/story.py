"""A history's clock, and its account of what has happened."""

import time

START = 1_800_000_000.0
MINUTE, HOUR, DAY = 60, 3600, 86400


class Broken(AssertionError):
    """A guarantee does not hold."""


class Story:
    def __init__(self):
        self.now = START
        self._lines = []
        self._broken = []

    def tell(self, who, what):
        self._lines.append((self.now, who, what))

    def require(self, holds, otherwise):
        """Raises nothing yet, since the engine would take the error for its own."""
        if not holds:
            self._broken.append(otherwise)
            self.tell("BROKEN", otherwise)

    def raise_if_broken(self):
        if self._broken:
            lines = (f"{when - START:12.3f} {who}: {what}" for when, who, what in self._lines[-400:])
            error = Broken(self._broken[0])
            error.add_note("\n".join(lines))
            raise error

    @property
    def stamp(self):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(self.now))
