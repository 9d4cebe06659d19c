"""Logs in to Rucio as the owner of a task's outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from plugins.data.rucio_client import RucioClient
from plugins.data.settings import DataSettings
from plugins.data.web_errors import NotAuthenticated
from plugins.rucio_outputs.names import owner_of
from worker.api import (
    CREDENTIALS,
    Refuse,
    Services,
    Settings,
    TaskRequest,
    https_client,
    replace,
)


@dataclass(frozen=True)
class Session:
    rucio: RucioClient
    scope: str
    http: httpx.Client
    """A client that authenticates with the user's proxy."""


def is_set_up(settings: Settings) -> bool:
    return bool(settings.of(DataSettings).rucio_url) and settings.stageout.has_storage


@contextmanager
def session_for(services: Services, request: TaskRequest) -> Iterator[Session]:
    """Log in with the user's own proxy, so that Rucio decides whether they may use a group's account."""
    settings, user = services.settings, request.user
    data, owner = settings.of(DataSettings), owner_of(request)
    proxy = services.plugin(CREDENTIALS, settings.credentials.plugin).renew(user).proxy
    if proxy is None:
        raise Refuse(
            f"Transfers by Rucio need a proxy of {user.name}, and this TaskWorker has none. Choose an "
            f"outLFNDirBase outside the rucio area, or write to {settings.contact}.",
            "no_proxy",
        )
    with https_client(
        replace(settings.tls, certificate=str(proxy), key=None), data.request_deadline_s
    ) as http:
        try:
            rucio = RucioClient(http, data, owner.account)
        except NotAuthenticated:
            raise Refuse(
                f"Rucio does not let {user.name} use the account {owner.account}, to which outLFNDirBase "
                "belongs. Ask that account's manager to add your certificate, or choose another folder.",
                "cannot_write",
            ) from None
        yield Session(rucio, owner.scope, http)
