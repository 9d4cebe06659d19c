"""HTTPS with the service's certificate. Servers are always verified."""

import ssl
from pathlib import Path
from typing import TYPE_CHECKING

from worker.errors import SettingsError
from worker.settings.core import CertificateSettings

if TYPE_CHECKING:
    import httpx


def https_client(
    tls: CertificateSettings, timeout_s: float, *, identify: bool = True, public: bool = False
) -> "httpx.Client":
    """Return an httpx client. With `identify` false it sends no certificate, as for a signed URL.

    With `public`, for a server that is no grid service, it trusts the system's authorities as well as
    `tls.ca`.
    """
    import httpx  # slow to import, and most commands make no request

    try:
        if tls.ca and Path(tls.ca).is_dir():
            context = ssl.create_default_context(capath=tls.ca)
        else:
            context = ssl.create_default_context(cafile=tls.ca)
        if public and tls.ca:
            context.load_default_certs()
        if identify and tls.certificate:
            context.load_cert_chain(tls.certificate, tls.key)
    except OSError as error:
        raise SettingsError(f"Settings: the files named in [tls] cannot be used: {error}") from None
    return httpx.Client(verify=context, timeout=timeout_s, headers={"User-Agent": "CRABTaskWorker/celery"})


def connection_fault(error: "httpx.RequestError") -> str:
    """Return why a request got no answer, as a phrase for the end of a message."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"this TaskWorker does not trust its certificate ({cause.reason}: {cause.verify_message})"
        cause = cause.__cause__ or cause.__context__
    return str(error) or type(error).__name__
