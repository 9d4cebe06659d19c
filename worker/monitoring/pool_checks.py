"""Checks of the collectors and the schedds. They need no Redis, and submit nothing."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from worker.contracts.findings import Finding, failed, ok, skipped, warning
from worker.errors import Retry
from worker.model.ads import Ad
from worker.schedds.directory import is_ours
from worker.services import Services

AT_ONCE = 8
_TOKEN = "a token in the SEC_TOKEN_DIRECTORY of condor_config"


def check_pool(services: Services) -> Iterator[Finding]:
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
            ads = services.condor.schedd_ads(["Name", "MyAddress", "CMSGWMS_Type", "IsOK"], collector)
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
            yield from threads.map(partial(_schedd, services, collector), ours)
    for name in sorted(set(settings.schedds.weights) - listed) if all_answered else ():
        remedy = "Start it, or correct its name in schedds.weights."
        yield failed(f"schedd {name}", "No collector lists it.", remedy)


def _listing(collector: str, listed: int, ours: int) -> Finding:
    detail = f"{collector} lists {listed} schedd(s), {ours} of them ours."
    if ours:
        return ok("collector", detail)
    remedy = 'Name the schedds in schedds.weights, or have them advertise CMSGWMS_Type = "crabschedd".'
    return failed("collector", detail, remedy)


def _schedd(services: Services, collector: str, ad: Ad) -> Finding:
    check = f"schedd {ad['Name']}"
    get_it_running = f"Check that it runs, and that this host can reach it. Its address is {ad['MyAddress']}."
    try:
        identity, problem = services.condor.with_collector(_may_write, ad["MyAddress"], collector=collector)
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


def _may_write(_collector: Any, address: str) -> tuple[str, str | None]:
    """Runs in the gateway's helper. Return our identity at the schedd, and what is wrong."""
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
