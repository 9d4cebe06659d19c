"""The checks of `taskworker doctor`. One that fails does not stop the others."""

import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509

from worker.condor.own_pool import find_pool, may_write
from worker.contracts.base import Finding, Plugin, failed, ok, skipped, warning
from worker.contracts.registry import (
    CREDENTIALS,
    DATA_CATALOGS,
    FRONTENDS,
    KINDS,
    LISTENERS,
    PICKERS,
    SHAPERS,
    SITE_CATALOGS,
)
from worker.contracts.services import Kind
from worker.contracts.storage import StoreFull
from worker.engine.startup import check_plugins
from worker.errors import Fail, Retry, SettingsError, TaskWorkerError
from worker.health import NO_WORKER
from worker.model.ads import Ad
from worker.monitoring.redis_checks import check_redis
from worker.monitoring.schedd_checks import ATTRIBUTES, try_schedd
from worker.schedds.directory import is_ours
from worker.services import Services
from worker.settings import Settings
from worker.settings.loading import CONFIG_VARIABLE, load_settings

AT_ONCE = 8
_TOKEN = "a token in the SEC_TOKEN_DIRECTORY of condor_config"

CERTIFICATE_NOTICE_DAYS = 21


def check_pool(services: Services) -> Iterator[Finding]:
    try:
        found = Services(find_pool(services.settings))
    except Fail as error:
        problem, _, remedy = str(error).partition("\n")
        yield failed("collector", problem, remedy)
        yield skipped("schedds", "They need a collector.")
        return
    with closing(found.condor):
        yield from _check_collectors(found)


def _check_collectors(services: Services) -> Iterator[Finding]:
    settings = services.settings
    if not settings.collector:
        problem = "No collector is named, and no local pool is running."
        yield failed("collector", problem, "Start a pool with `taskworker up`, or set collector.")
        yield skipped("schedds", "They need a collector.")
        return
    listed: set[str] = set()
    all_answered = True
    for collector in (settings.collector, *settings.schedds.other_collectors):
        try:
            ads = services.condor.schedd_ads(ATTRIBUTES, collector)
        except Retry as error:
            all_answered = False
            remedy = f"Check the address, that the collector runs, and that it accepts {_TOKEN}."
            yield failed("collector", error, remedy)
            yield skipped("schedds", f"They need the collector {collector}.")
            continue
        ours = sorted((ad for ad in ads if is_ours(ad, settings.schedds)), key=lambda ad: ad["Name"])
        listed |= {ad["Name"] for ad in ours}
        yield _listing(collector, len(ads), len(ours))
        with ThreadPoolExecutor(AT_ONCE) as threads:
            for findings in threads.map(partial(_schedd, services, collector), ours):
                yield from findings
    for name in sorted(set(settings.schedds.weights) - listed) if all_answered else ():
        remedy = "Start it, or correct its name in schedds.weights."
        yield failed(f"schedd {name}", "No collector lists it.", remedy)


def _listing(collector: str, listed: int, ours: int) -> Finding:
    detail = f"{collector} lists {listed} schedd(s), {ours} of them ours."
    if ours:
        return ok("collector", detail)
    remedy = 'Name the schedds in schedds.weights, or have them advertise CMSGWMS_Type = "crabschedd".'
    return failed("collector", detail, remedy)


def _schedd(services: Services, collector: str, ad: Ad) -> list[Finding]:
    return try_schedd(services, collector, ad, _login(services, collector, ad))


def _login(services: Services, collector: str, ad: Ad) -> Finding:
    check = f"schedd {ad['Name']}"
    get_it_running = f"Check that it runs, and that this host can reach it. Its address is {ad['MyAddress']}."
    try:
        identity, problem = services.condor.with_collector(may_write, ad["MyAddress"], collector=collector)
    except Retry:
        return failed(check, "It does not answer.", get_it_running)
    if problem and "connect" in problem.lower():
        return failed(check, problem, get_it_running)
    if problem:
        remedy = f"Put {_TOKEN}, for an identity that is in the schedd's ALLOW_WRITE. Its SchedLog says more."
        return failed(check, f"We may not submit: {problem}", remedy)
    if ad.get("IsOK") is False:
        return warning(check, "It advertises IsOK = false, so it gets no DAGs.", "Check its load.")
    return ok(check, f"We may submit, as {identity}.")


def examine(with_redis: Callable[[Settings], Settings] = lambda settings: settings) -> Iterator[Finding]:
    """`with_redis` starts the Redis of an existing pool, and returns the settings with its address."""
    file = os.environ.get(CONFIG_VARIABLE)
    try:
        settings = load_settings()
    except SettingsError as error:
        remedy = f"Correct {f'{file} or ' if file else ''}the TASKWORKER_* variables. See docs/settings.md."
        yield failed("settings", str(error).removeprefix("Settings: "), remedy)
        yield from (skipped(name, "It needs the settings.") for name in _CHECKS)
        return
    yield _settings(settings, file)
    checks = dict(_CHECKS)
    if settings.runs_in_background:
        try:
            checks["redis"] = partial(_own_redis, with_redis(settings))
        except Fail as error:
            yield failed("redis", error, "Do as that says. See docs/existing-pool.md.")
            del checks["redis"]
    services = Services(settings)
    try:
        for name, check in checks.items():
            try:
                yield from check(services)
            except Exception as error:  # a plugin's own code can raise anything
                remedy = "Fix what failed above and try again. If nothing did, report this as a bug."
                yield failed(name, f"The check broke off: {type(error).__name__}: {error}", remedy)
    finally:
        services.condor.close()


def _own_redis(settings: Settings, _services: Services) -> Iterator[Finding]:
    """The worker of an existing pool stops by itself, and what it knew of the schedd then grows old."""
    findings = list(check_redis(Services(settings)))
    if any(finding.detail == NO_WORKER for finding in findings):
        findings = [finding for finding in findings if finding.check not in ("workers", "pool")]
        findings.append(ok("workers", "None runs, since no task is live. The next task starts one."))
    yield from findings


def _settings(settings: Settings, file: str | None) -> Finding:
    if not file:
        return ok("settings", f"Defaults and variables; {CONFIG_VARIABLE} names no file.")
    with suppress(ValueError):  # a malformed URL is the Redis check's to report
        url = urlsplit(settings.redis_url or "")
        spellings = re.findall("sentinel_password=[^&]+", url.query) + [f":{url.password}@"] * bool(
            url.password
        )
        if (
            spellings
            and os.stat(file).st_mode & stat.S_IROTH
            and any(spelling.encode() in Path(file).read_bytes() for spelling in spellings)
        ):
            problem = f"{file} holds Redis's password, and every user of this host can read it."
            return warning("settings", problem, "Restrict it with chmod, or use TASKWORKER_REDIS_URL.")
    return ok("settings", f"Read from {file}.")


def _plugins(services: Services) -> Iterator[Finding]:
    try:
        check_plugins(services)
    except SettingsError as error:
        remedy = "No worker will start. `taskworker plugins` lists what is installed, and what is broken."
        yield failed("plugins", error, remedy)
    else:
        installed = sum(len(kind.entries()) for kind in KINDS)
        yield ok("plugins", f"{installed} are installed, and all that the settings name can be used.")


def _artifacts(services: Services) -> Iterator[Finding]:
    place = services.settings.artifacts_url or str(services.settings.home_path / "artifacts")
    remedy = f"Give this user the right to create and delete files in {place}, and see that there is room."
    if "://" in place.removeprefix("file://"):
        remedy = (
            "Check artifacts_url and that the bucket exists. S3 needs `pip install crab-taskworker[s3]`, "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
            "A private authority goes in AWS_CA_BUNDLE."
        )
    probe, content = f"doctor-{secrets.token_hex(8)}", secrets.token_bytes(64)
    try:
        artifacts = services.artifacts.of(probe)
        ref = artifacts.put(content)
        try:
            intact = artifacts.get(ref) == content
        finally:
            services.artifacts.delete(probe)
    except StoreFull as error:
        yield failed("artifacts", error, "Enlarge it, or delete ended tasks with `taskworker purge`.")
        return
    except (TaskWorkerError, OSError) as error:
        yield failed("artifacts", error, remedy)
        return
    if intact:
        yield ok("artifacts", f"Wrote, read and deleted a file in {_without_login(place)}.")
    else:
        yield failed("artifacts", "A file came back changed.", remedy)


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1)


def _certificate(services: Services) -> Iterator[Finding]:
    file = services.settings.tls.certificate
    if not file:
        yield skipped("certificate", "tls.certificate is not set.")
        return
    try:
        certificate = x509.load_pem_x509_certificate(Path(file).read_bytes())
        Path(services.settings.tls.key or file).open("rb").close()
    except (OSError, ValueError) as error:
        problem = error if isinstance(error, OSError) else f"{file} is not a PEM certificate."
        yield failed("certificate", problem, "Name PEM files that this user can read in [tls].")
        return
    end = certificate.not_valid_after_utc
    days = (end - datetime.now(UTC)).days
    detail = f"{file} {'expired' if days < 0 else 'expires'} on {end:%Y-%m-%d}."
    if days >= CERTIFICATE_NOTICE_DAYS:
        yield ok("certificate", detail)
    else:
        yield (failed if days < 0 else warning)("certificate", detail, "Renew it, and restart the workers.")


def _front_ends(services: Services) -> Iterator[Finding]:
    for name in FRONTENDS.entries():
        yield from services.plugin(FRONTENDS, name).findings()


def _other_plugins(services: Services) -> Iterator[Finding]:
    settings = services.settings
    chosen: list[tuple[Kind[Plugin], str]] = [
        (DATA_CATALOGS, settings.data.catalog),
        (SITE_CATALOGS, settings.sites.catalog),
        (CREDENTIALS, settings.credentials.plugin),
        (PICKERS, settings.schedds.picker),
    ]
    with suppress(SettingsError):  # the check of the plugins has reported it
        for kind, name in chosen:
            yield from services.plugin(kind, name).findings()
        for hook in (*services.hooks(SHAPERS).values(), *services.hooks(LISTENERS).values()):
            yield from hook.findings()


_CHECKS: dict[str, Callable[[Services], Iterator[Finding]]] = {
    "plugins": _plugins,
    "redis": check_redis,
    "artifacts": _artifacts,
    "collector": check_pool,
    "certificate": _certificate,
    "front ends": _front_ends,
    "catalogues": _other_plugins,
}
