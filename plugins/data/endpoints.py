"""The check of `taskworker doctor` that a CMS web service answers, made with the workers' TLS settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import httpx

from worker.api import Finding, Settings, SettingsError, Verdict, connection_fault, https_client

_CHECK_TIMEOUT_S = 20


@dataclass(frozen=True)
class Endpoint:
    check: str
    setting: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict)
    public: bool = False


def finding(endpoint: Endpoint, settings: Settings) -> Finding:
    """Check for `taskworker doctor` that a service answers, with the workers' TLS settings."""
    authorities = "tls.ca or the system" if endpoint.public else "tls.ca"
    remedy = f"Check {endpoint.setting}, that {authorities} has the server's authority, and tls.certificate."
    try:
        with (
            https_client(settings.tls, _CHECK_TIMEOUT_S, public=endpoint.public) as client,
            client.stream("GET", endpoint.url, headers=endpoint.headers) as reply,
        ):
            if reply.status_code == 200:
                return Finding(endpoint.check, Verdict.OK, f"{reply.url.host} answers.")
            problem = f"It answers {reply.status_code} {reply.reason_phrase}."
    except httpx.RequestError as error:
        problem = f"It does not answer: {connection_fault(error)}"
    except (SettingsError, httpx.InvalidURL) as error:
        problem = str(error)
    return Finding(endpoint.check, Verdict.FAILED, problem, remedy)
