"""Finds out early whether the user has a usable credential, and which groups the jobs belong to."""

from pathlib import Path

from worker.api import CREDENTIALS, Action, Context, Done, Refuse, Retry, Settings, TaskRequest, replace


class CredentialCheck(Action):
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return CREDENTIALS.load(settings.credentials.plugin).needed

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
            if site.name != "local"  # a symlink to the site that the host is at
        }
        return [site for site, path in lists.items() if path.is_file() and login.lower() in _logins(path)]
    except OSError as error:
        raise Retry(f"The lists of local users in credentials.siteconf cannot be read: {error}") from None


def _logins(path: Path) -> set[str]:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return {line.partition("#")[0].strip().lower() for line in text.splitlines()}
