"""DIRAC-style JDL files."""

from worker.settings.base import Section


class JdlSettings(Section, frozen=True):
    """DIRAC-style JDL files."""
