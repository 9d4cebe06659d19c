"""HTTPS with the service's certificate. Servers are always verified."""

import ssl
from pathlib import Path

import httpx

from worker.errors import SettingsError
from worker.settings.core import CertificateSettings


def https_client(tls: CertificateSettings, timeout_s: float, *, identify: bool = True) -> httpx.Client:
    """Return a client. With `identify` false it shows no certificate, as signed URLs need none."""
    try:
        if tls.ca and Path(tls.ca).is_dir():
            context = ssl.create_default_context(capath=tls.ca)
        else:
            context = ssl.create_default_context(cafile=tls.ca)
        if identify and tls.certificate:
            context.load_cert_chain(tls.certificate, tls.key)
    except OSError as error:
        raise SettingsError(f"Settings: the files named in [tls] cannot be used: {error}") from None
    return httpx.Client(verify=context, timeout=timeout_s, headers={"User-Agent": "CRABTaskWorker/celery"})
