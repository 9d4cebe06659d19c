"""Finds the collector and the user's schedd as HTCondor's own tools do, and logs in there.

The bindings refuse to log in by FS at daemons that lack a security fix of 24.0.22 and 25.0.12. The machine's
own tools still can, so condor_token_fetch gets a token for them.
"""

import base64
import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from worker.condor.processes import CallFailed, Helper
from worker.errors import Fail
from worker.model.base import DAY, Frozen, replace
from worker.settings import Settings

TOKEN_LIFETIME_S = int(DAY)
_UNNAMED = "new"
"""The file of a token that had to be fetched before the schedd's name was known."""


class OwnPool(Frozen, frozen=True):
    collector: str
    schedd: str
    owners: tuple[str, ...]
    """The names under which the user's jobs are queued."""

    def applied_to(self, settings: Settings) -> Settings:
        """Fill in what the settings leave open."""
        named = settings.schedds
        schedds = replace(
            named, weights=named.weights or {self.schedd: 1.0}, owners=named.owners or self.owners
        )
        return replace(settings, collector=settings.collector or self.collector, schedds=schedds)


def find_pool(settings: Settings) -> Settings:
    """Return the settings with the collector and the schedd. Those of another pool come back unchanged."""
    return log_in(settings).applied_to(settings) if settings.uses_existing_pool else settings


def log_in(settings: Settings, schedd: str | None = None) -> OwnPool:
    """See that we may submit at a schedd, by default the user's. Raise Fail, with the remedy, if not."""
    tokens, weights = settings.fetched_tokens, settings.schedds.weights
    assert tokens
    schedd = schedd or max(weights, key=weights.__getitem__, default=None)
    try:
        return _probe(settings, schedd, tokens)
    except CallFailed as error:
        problem = str(error).rstrip(".")
    try:
        file = _fetch_token(settings, schedd)
        found = _probe(settings, schedd, tokens)
    except CallFailed as error:
        token_problem = str(error).rstrip(".")
    else:
        with suppress(FileNotFoundError):  # another command was quicker
            file.replace(tokens / quote(found.schedd, safe=""))
        return found
    if tokens.exists():
        with suppress(CallFailed):  # our tokens hide the user's own, which may be better
            found = _probe(settings, schedd, None)
            shutil.rmtree(tokens, ignore_errors=True)
            return found
    name = "".join(f" {shlex.quote(word)}" for word in _name_option(schedd))
    raise Fail(
        f"{f'The schedd {schedd}' if schedd else 'Your schedd'} cannot be used: {problem}. "
        f"Fetching a token did not help: {token_problem}.\n"
        f"If `condor_q{name}` fails too, the pool is down or this machine is not set up for it. If it works, "
        f"type `condor_token_fetch{name} -token taskworker`, or else "
        f"`condor_token_request{name} -type schedd -token taskworker`, which an administrator must approve."
    )


def renew_tokens(settings: Settings) -> None:
    """Replace the fetched tokens of the schedds in use, once half of their life is over."""
    assert settings.fetched_tokens
    for file in settings.fetched_tokens.glob("*"):
        if (schedd := unquote(file.name)) in settings.schedds.weights and _is_old(file):
            try:
                _fetch_token(settings, schedd)
            except CallFailed as error:
                raise Fail(f"The token for {schedd} was not renewed: {error}") from None


def _is_old(token: Path) -> bool:
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.read_text().split(".")[1] + "=="))
        return "exp" in claims and bool(time.time() > (claims["iat"] + claims["exp"]) / 2)
    except (OSError, LookupError, ValueError):
        return True


def _name_option(schedd: str | None) -> list[str]:
    """The tools cannot locate a bare host name, so they reach such a schedd only as the default one."""
    return ["-name", schedd] if schedd and ("." in schedd or "@" in schedd) else []


def _fetch_token(settings: Settings, schedd: str | None) -> Path:
    """The token allows only what a submitter needs, and travels through a pipe."""
    command = ["condor_token_fetch", "-authz", "READ", "-authz", "WRITE", "-lifetime", str(TOKEN_LIFETIME_S)]
    named = {"CONDOR_CONFIG": settings.condor_config, "_condor_COLLECTOR_HOST": settings.collector}
    try:
        done = subprocess.run(
            [*command, *_name_option(schedd)],
            env=os.environ | {name: value for name, value in named.items() if value},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=settings.schedds.call_deadline_s,
        )
    except FileNotFoundError:
        raise CallFailed("condor_token_fetch is not on the PATH") from None
    except subprocess.TimeoutExpired:
        raise CallFailed("condor_token_fetch got no answer") from None
    if done.returncode or not done.stdout.strip():
        raise CallFailed(" ".join(done.stderr.decode(errors="replace").split()) or "no token came")
    folder = settings.fetched_tokens
    assert folder
    for each in (settings.whole_home, settings.home_path, folder):
        each.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", delete=False) as partial:
        partial.write(done.stdout)
    return Path(partial.name).replace(folder / quote(schedd or _UNNAMED, safe=""))


def _probe(settings: Settings, schedd: str | None, tokens: Path | None) -> OwnPool:
    """Use a new helper, since the bindings remember that they have found no token."""
    helper = Helper(settings.condor_config, tokens)
    try:
        call = (settings.collector or "", _located, (settings.collector, schedd))
        found = helper.call("with_collector", call, settings.schedds.call_deadline_s)
    finally:
        helper.stop()
    if found is None:
        raise Fail(
            "HTCondor's configuration on this machine names no pool: COLLECTOR_HOST is not set.\nLog in to a "
            "machine where `condor_submit` works, or use `--pool private`."
        )
    collector, name, identity = found
    return OwnPool(collector, name, (identity.partition("@")[0],))


def _located(_collector: Any, collector: str | None, schedd: str | None) -> tuple[str, str, str] | None:
    """Runs in a helper. Return the collector, the schedd's name as it lists it, and our identity there."""
    import htcondor2

    if not (collector := collector or htcondor2.param.get("COLLECTOR_HOST")):
        return None
    htcondor2.param["COLLECTOR_HOST"] = collector
    pool = htcondor2.Collector()
    wanted = {"Name": schedd} if schedd else pool.locate(htcondor2.DaemonType.Schedd)
    for ad in pool.query(htcondor2.AdType.Schedd, "true", ["Name", "MyAddress"]):
        if ad["Name"] == wanted.get("Name") or ad["MyAddress"] == wanted.get("MyAddress"):
            identity, problem = may_write(pool, ad["MyAddress"])
            if problem:
                raise RuntimeError(problem)
            return collector, ad["Name"], identity
    raise RuntimeError(f"the collector {collector} does not list {wanted.get('Name')}")


def may_write(_collector: Any, address: str) -> tuple[str, str | None]:
    """Runs in a helper. Return our identity at the schedd, and what is wrong."""
    import htcondor2

    try:
        reply = htcondor2.ping(address, "WRITE")
    except htcondor2.HTCondorException as error:
        return "", " ".join(str(error).split())
    identity = reply.get("MyRemoteUserName", "unauthenticated@unmapped")
    if not reply.get("AuthorizationSucceeded"):
        return identity, f"{identity} has no WRITE permission."
    # An open schedd passes the ping, and then finds no owner for the jobs.
    if identity.endswith("@unmapped"):
        return identity, f"it knows us only as {identity}."
    return identity, None
