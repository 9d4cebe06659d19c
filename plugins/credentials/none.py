"""For a pool that needs no proxies."""

from worker.contracts.credentials import Credential, Credentials
from worker.model.request import Submitter


class NoCredentials(Credentials):
    def obtain(self, user: Submitter) -> Credential:
        return Credential(proxy=None, groups=self.settings.access.groups.get(user.name, ()))
