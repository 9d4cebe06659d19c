"""Finds out early whether the user has a usable credential, and which groups the jobs belong to."""

from pathlib import Path

from worker.contracts.actions import Action, Context, Done
from worker.contracts.registry import CREDENTIALS
from worker.errors import Refuse, Retry
from worker.model.base import replace
from worker.model.request import TaskRequest
from worker.settings import Settings


class CredentialCheck(Action):
    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return settings.credentials.plugin != "none"

    def run(self, context: Context) -> Done:
        user, settings = context.request.user, context.settings
        credential = context.services.plugin(CREDENTIALS, settings.credentials.plugin).obtain(user)
        own = credential.groups or settings.access.groups.get(user.name, ())
        siteconf = settings.credentials.siteconf
        groups = tuple(sorted({*own, *(_local_sites(Path(siteconf), user.name) if siteconf else ())}))
        if not groups:
            raise Refuse(
                f"{user.name} is in no group: the proxy has no VOMS attributes, and no site lists the user "
                f"as local. Use a proxy made with `voms-proxy-init -voms`, or write to {settings.contact}.",
                "no_group",
            )
        return Done(
            f"{user.name} has a credential, and is in {', '.join(groups)}",
            change=lambda record: replace(record, groups=groups),
        )


def _local_sites(siteconf: Path, login: str) -> list[str]:
    """Return the sites that list this login, one to a line, among their local users."""
    try:
        lists = {
            site.name: site / "GlideinConfig" / "local-users.txt"
            for site in siteconf.iterdir()
            if site.name != "local"  # a link to the site that the host is at
        }
        return [site for site, path in lists.items() if path.is_file() and login.lower() in _logins(path)]
    except OSError as error:
        raise Retry(f"The lists of local users in credentials.siteconf cannot be read: {error}") from None


def _logins(path: Path) -> set[str]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return {line.partition("#")[0].strip().lower() for line in text.splitlines()}
