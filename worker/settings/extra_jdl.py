"""What users may say to HTCondor at this site."""

from fnmatch import fnmatchcase

from worker.settings.base import Section


class Grant(Section, frozen=True):
    """What some users may say beyond the allow-lists, with any value."""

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
    """A task's own attributes that also its DAG job has under their names, with * for any text. That job runs
    on the schedd, and gets the others as CRAB_Label_<name>."""

    def for_user(self, login: str) -> "ExtraJdlSettings":
        """Return the lists with this user's grants added."""
        own = [grant for grant in self.grants.values() if any(fnmatchcase(login, u) for u in grant.users)]
        return ExtraJdlSettings(
            commands=(*self.commands, *(name for grant in own for name in grant.commands)),
            attributes=(*self.attributes, *(name for grant in own for name in grant.attributes)),
            functions=self.functions,
        )
