"""The submit commands and attributes that users may set at this site."""

from fnmatch import fnmatchcase

from worker.settings.base import Section


class Grant(Section, frozen=True):
    """Commands and attributes beyond the allow-lists, which some users may set to any value."""

    users: tuple[str, ...]
    """Logins, with * for any text."""
    commands: tuple[str, ...] = ()
    """Submit commands."""
    attributes: tuple[str, ...] = ()
    """Job attributes."""


class ExtraJdlSettings(Section, frozen=True):
    """What this site adds to the allow-lists for `[Ads]` and `extraJDL`."""

    commands: tuple[str, ...] = ()
    """Submit commands."""
    attributes: tuple[str, ...] = ()
    """Job attributes that have a meaning to HTCondor or CRAB."""
    functions: tuple[str, ...] = ()
    """ClassAd functions."""
    grants: dict[str, Grant] = {}
    """Additions for named users only, each under a name of your choice."""
    dag_attributes: tuple[str, ...] = ()
    """The task attributes that are also put on its DAG job under their own names; * stands for any text. The
    DAG job runs on the schedd, so it gets all others as CRAB_Label_<name>."""

    def for_user(self, login: str) -> "ExtraJdlSettings":
        """Return the lists with this user's grants added."""
        own = [grant for grant in self.grants.values() if any(fnmatchcase(login, u) for u in grant.users)]
        return ExtraJdlSettings(
            commands=(*self.commands, *(name for grant in own for name in grant.commands)),
            attributes=(*self.attributes, *(name for grant in own for name in grant.attributes)),
            functions=self.functions,
        )
