"""Explains the failures of voms-proxy-init, and works around one of its bugs."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from plugins.credentials.proxy import complaint
from plugins.settings import CredentialSettings
from worker.api import Refuse, Retry, Settings, SettingsError, https_client, replace

_GRID_AUTHORITIES = "/etc/grid-security/certificates"
_UNREADABLE = re.compile("incorrectly formatted|Error decoding AC")
_UNSIGNED_POLICY = re.compile(r"\bsign (the )?AUP", re.IGNORECASE)
_NOT_GRANTED = re.compile(
    "unknown to this VO|Unable to satisfy|not authorized|suspended|not active|Error decoding AC",
    re.IGNORECASE,
)


def voms_error(
    result: subprocess.CompletedProcess[str], proxy: Path, login: str, attributes: str, settings: Settings
) -> Refuse | Retry:
    """Return the error for a failed call that asked for `attributes`, as <vo>:<FQAN>, with `proxy`.

    The C client often hides the server's reason. It prints the same error for an unsigned usage policy as for
    the error page of a server that is down. In such cases we ask the server ourselves.
    """
    said = result.stderr + result.stdout
    reason = _servers_reason(proxy, attributes, settings) if _UNREADABLE.search(said) else None
    vo = attributes.partition(":")[0]
    sign = f"Sign the acceptable use policy (AUP) of {vo} on its IAM page, and try again."
    if _UNSIGNED_POLICY.search(reason or said):
        return Refuse(f"VOMS says that {login} must sign the usage policy. {sign}", "unsigned_policy")
    if _NOT_GRANTED.search(reason or said):
        return Refuse(
            f"VOMS does not grant {attributes} to {login}{f' ({reason})' if reason else ''}. Check your "
            f"membership, voGroup and voRole with `voms-proxy-init -voms {attributes}`.",
            "not_in_vo",
        )
    doubt = (
        " An unsigned usage policy (AUP) can look like this."
        if _UNREADABLE.search(said) and not reason
        else ""
    )
    return Retry(f"VOMS gave no attributes for {login}: {reason or complaint(result)}.{doubt}")


def _servers_reason(proxy: Path, attributes: str, settings: Settings) -> str | None:
    """Return the first error message that one of the VO's servers gives, or else an HTTP status."""
    vo, _, fqan = attributes.partition(":")
    authorities = settings.tls.ca or os.environ.get("X509_CERT_DIR", _GRID_AUTHORITIES)
    as_user = replace(settings.tls, certificate=str(proxy), key=None, ca=authorities)
    status = None
    with suppress(SettingsError), https_client(as_user, settings.of(CredentialSettings).timeout_s) as client:
        for server in _servers(vo, Path(settings.of(CredentialSettings).vomses or "/etc/vomses")):
            with suppress(httpx.RequestError, httpx.InvalidURL):
                reply = client.get(f"https://{server}/generate-ac", params={"fqans": fqan, "lifetime": 3600})
                if message := re.search("<error>.*?<message>([^<]+)<", reply.text, re.DOTALL):
                    return " ".join(message[1].split())[:300].rstrip(".")
                if reply.is_server_error:
                    status = f"{server} answers {reply.status_code} {reply.reason_phrase}"
    return status


def _servers(vo: str, vomses: Path) -> Iterator[str]:
    """Yield host:port from the lines "alias" "host" "port" "DN" "VO" of a file, or of a folder's files."""
    for file in sorted(vomses.glob("*")) if vomses.is_dir() else [vomses]:
        with suppress(OSError, ValueError):
            for line in file.read_text().splitlines():
                fields = shlex.split(line, comments=True)
                if len(fields) >= 5 and fields[0] == vo:
                    yield f"{fields[1]}:{fields[2]}"


PEM = serialization.Encoding.PEM


def add_identified_proxy(path: Path) -> None:
    """Replace the proxy with a child proxy that has the same lifetime and rights, and a key identifier.

    voms-clients 2.1.0~rc3, which Debian 12 has, cannot sign with a proxy that lacks a subject key identifier,
    and MyProxy's proxies all lack one. It then leaves the file unchanged, and reports success.
    """
    content = path.read_bytes()
    chain = x509.load_pem_x509_certificates(content)
    signer = serialization.load_pem_private_key(content, None)
    assert isinstance(signer, rsa.RSAPrivateKey), "myproxy-logon makes RSA keys"
    key = rsa.generate_private_key(65537, signer.key_size)
    parent, serial = chain[0], x509.random_serial_number() % 2**31 + 1
    number = x509.RelativeDistinguishedName([x509.NameAttribute(x509.NameOID.COMMON_NAME, str(serial))])
    builder = x509.CertificateBuilder(
        issuer_name=parent.subject,
        subject_name=x509.Name([*parent.subject.rdns, number]),
        public_key=key.public_key(),
        serial_number=serial,
        not_valid_before=parent.not_valid_before_utc,
        not_valid_after=parent.not_valid_after_utc,
        extensions=[item for item in parent.extensions if item.critical],
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    key_text = key.private_bytes(
        PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    certificate = builder.sign(signer, hashes.SHA256())
    path.write_bytes(
        certificate.public_bytes(PEM) + key_text + b"".join(older.public_bytes(PEM) for older in chain)
    )
