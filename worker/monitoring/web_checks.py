"""Whether DBS, Rucio, CRIC and the global blacklist answer this service, with the trust that workers use."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import httpx

from worker.errors import SettingsError
from worker.https import connection_fault, https_client
from worker.monitoring.findings import Finding, failed, ok
from worker.services import Services
from worker.settings import Settings

_TIMEOUT_S = 20


@dataclass(frozen=True)
class _Probe:
    check: str
    setting: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    public: bool = False


def check_web_services(services: Services) -> Iterator[Finding]:
    for probe in _probes(services.settings):
        yield _finding(probe, services.settings)


def _probes(settings: Settings) -> Iterator[_Probe]:
    data, cric = settings.data, settings.cric
    for name, url in data.dbs_instances.items():
        yield _Probe(f"dbs {name}", f"data.dbs_instances.{name}", f"{url.rstrip('/')}/serverinfo")
    if data.rucio_url:
        yield _Probe("rucio", "data.rucio_url", f"{data.rucio_url.rstrip('/')}/ping")
        login = f"{(data.rucio_auth_url or data.rucio_url).rstrip('/')}/auth/x509"
        account = {"X-Rucio-Account": data.rucio_account}
        yield _Probe("rucio login", "data.rucio_auth_url and rucio_account", login, account)
    if settings.sites.catalog == "cric" and cric.url:
        yield _Probe("cric", "cric.url", f"{cric.url.rstrip('/')}/api/cms/site/query/?json&preset=site-names")
        if cric.blacklist_url:
            yield _Probe("blacklist", "cric.blacklist_url", cric.blacklist_url, public=True)


def _finding(probe: _Probe, settings: Settings) -> Finding:
    authorities = "tls.ca or the system" if probe.public else "tls.ca"
    remedy = f"Check {probe.setting}, that {authorities} has the server's authority, and tls.certificate."
    try:
        with (
            https_client(settings.tls, _TIMEOUT_S, public=probe.public) as client,
            client.stream("GET", probe.url, headers=probe.headers) as reply,
        ):
            if reply.status_code == 200:
                return ok(probe.check, f"{reply.url.host} answers.")
            return failed(probe.check, f"It answers {reply.status_code} {reply.reason_phrase}.", remedy)
    except httpx.RequestError as error:
        return failed(probe.check, f"It does not answer: {connection_fault(error)}", remedy)
    except (SettingsError, httpx.InvalidURL) as error:
        return failed(probe.check, error, remedy)
