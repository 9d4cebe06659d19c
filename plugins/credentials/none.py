"""For a pool that needs no proxies."""

from worker.api import Credential, Credentials, Submitter


class NoCredentials(Credentials):
    needed = False

    def obtain(self, user: Submitter) -> Credential:
        return Credential(proxy=None, groups=self.settings.access.groups.get(user.name, ()))
