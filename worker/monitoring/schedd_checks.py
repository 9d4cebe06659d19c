"""`taskworker doctor`'s checks of what a schedd needs, once it has let us log in. They need no Redis."""

import getpass
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Protocol, cast

from msgspec import structs
from redis import RedisError

from worker.condor.gateway import Gateway
from worker.contracts.actions import Context
from worker.contracts.base import Finding, Verdict, ok, skipped, warning
from worker.contracts.condor import Stats
from worker.contracts.registry import ACTIONS
from worker.engine.admission import admitted
from worker.errors import Retry, TaskWorkerError, printable
from worker.model.ads import Ad
from worker.model.jobs import JobSpec
from worker.model.request import Payload, Submitter, TaskRequest
from worker.planning import run_offline, scratch_artifacts
from worker.services import Services
from worker.settings import Settings
from worker.settings.core import ChainSettings
from worker.settings.task_defaults import with_task_defaults

ATTRIBUTES = (
    *("Name", "MyAddress", "CondorVersion", "RemoteCondorSetup", "CMSGWMS_Type", "IsOK"),
    *("StartSchedulerUniverse", "MaxRunningSchedulerJobsPerOwner", "TotalSchedulerJobsRunning"),
)
"""What the checks read of a schedd's ad."""

OLDEST_TRIED = (23, 9, 6)
AD_BYTES = 10_000
"""The room that one attempt of a job takes in the history."""
_STOCK_HISTORY = {"ENABLE_HISTORY_ROTATION": True, "MAX_HISTORY_LOG": 20 << 20, "MAX_HISTORY_ROTATIONS": 2}


def try_schedd(services: Services, collector: str, ad: Ad, login: Finding) -> list[Finding]:
    """`login` is how the check of our login came out. It stands for the schedd unless that shows a fault."""
    if login.verdict is Verdict.FAILED:
        return _mild_if_drained(services, ad["Name"], [login])
    found = {finding.check: finding for finding in _trial(services.settings, ad)}
    first = found.pop(login.check, login)
    if first.verdict is Verdict.OK:
        first = _with_version(login, ad)
    history = [] if first.verdict is Verdict.FAILED else [_history(services, collector, ad)]
    return _mild_if_drained(services, ad["Name"], [first, *found.values(), *history])


class _TriesSchedds(Protocol):
    def try_schedd(self, context: Context, ad: Ad) -> list[Finding]: ...


class _NoStats:
    """Lets the trial call a schedd that the workers take for silent, and tells them nothing."""

    def get(self, schedd: str) -> Stats:
        return Stats()

    def set_unreachable(self, schedd: str, error: str, *, silent: bool) -> None:
        pass


def _trial(settings: Settings, ad: Ad) -> Iterator[Finding]:
    # Any other action could refuse this task for a reason that is not the schedd's.
    building = ChainSettings(submit=("Splitter", "DagmanCreator"))
    services = Services(structs.replace(settings, chains=building), offline=True)
    services.condor = Gateway(settings, lambda: cast(Any, _NoStats()), lambda _: _location(ad))
    request = TaskRequest(
        name=f"doctor-{secrets.token_hex(8)}",
        user=Submitter(name=getpass.getuser()),
        payload=Payload(script="trial"),
        jobs=(JobSpec(id="1"),),
    )
    with scratch_artifacts() as (artifacts, _), closing(services.condor):
        try:
            if settings.uses_existing_pool:
                request = admitted(with_task_defaults(request, settings.task_defaults), settings)
            context = run_offline(request, services, artifacts, None)
            creator = cast(_TriesSchedds, services.plugin(ACTIONS, "DagmanCreator"))
            yield from creator.try_schedd(context, ad)
        except TaskWorkerError as error:
            problem = f"The trial job cannot be built: {error}"
            yield warning(f"schedd {ad['Name']}", problem, "Fix that, and run doctor again.")


def _with_version(login: Finding, ad: Ad) -> Finding:
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", ad.get("CondorVersion", ""))
    if not version or login.verdict is not Verdict.OK:
        return login
    detail = f"{login.detail} It runs HTCondor {version[0]}"
    if tuple(map(int, version.groups())) >= OLDEST_TRIED:
        return ok(login.check, f"{detail}.")
    remedy = f"Run a small task first, or upgrade it to {'.'.join(map(str, OLDEST_TRIED))} or later."
    return warning(login.check, f"{detail}, which is older than any that we have tried.", remedy)


def _history(services: Services, collector: str, ad: Ad) -> Finding:
    check = f"history {ad['Name']}"
    most = min(services.settings.limits.max_jobs, services.settings.limits.max_round_jobs)
    try:
        problem, limits = services.condor.with_collector(_ask_history, _location(ad), collector=collector)
    except Retry:
        return skipped(check, "It has not told us its MAX_HISTORY_LOG. It may be busy.")
    if problem:
        remedy = "Have HISTORY set in its configuration. See docs/schedds.md."
        return warning(check, f"We cannot read it: {printable(problem)}", remedy)
    rotates, size, rotations = limits
    if not rotates:
        return ok(check, "It keeps every job.")
    # Just after a rotation, only the older files hold anything.
    jobs = size * rotations // AD_BYTES
    detail = f"It keeps about {jobs:,} jobs of all users"
    if jobs >= most:
        return ok(check, f"{detail}.")
    remedy = (
        f"Have MAX_HISTORY_LOG raised from {size} to {-(-most * AD_BYTES // rotations)} or more. "
        "See docs/schedds.md."
    )
    return warning(check, f"{detail}, and one DAG may have {most:,}.", remedy)


def _ask_history(_collector: Any, location: Ad) -> tuple[str, list[int]]:
    """Runs in the gateway's helper. Return why the history cannot be read, or else its settings."""
    import classad2
    import htcondor2

    try:
        htcondor2.Schedd(classad2.ClassAd(location)).history("true", ["ClusterId"], match=1)
    except htcondor2.HTCondorException as error:
        return " ".join(str(error).split()), []
    settings = htcondor2.RemoteParam(classad2.ClassAd(location))
    # A value may be an expression, such as 50 * 1024 * 1024.
    texts = (settings.get(name) or str(stock) for name, stock in _STOCK_HISTORY.items())
    return "", [int(classad2.ExprTree(text).eval()) for text in texts]


def _location(ad: Ad) -> Ad:
    return {name: ad[name] for name in ("Name", "MyAddress", "CondorVersion")}


def _mild_if_drained(services: Services, schedd: str, findings: list[Finding]) -> list[Finding]:
    """An operator drains a schedd in order to work on it, so its faults are then only warnings."""
    if any(finding.verdict is Verdict.FAILED for finding in findings):
        with suppress(RedisError, TaskWorkerError):  # the check of Redis reports that
            if services.stats.get(schedd).drained:
                return [
                    replace(each, verdict=Verdict.WARNING, detail=f"It is drained. {each.detail}")
                    if each.verdict is Verdict.FAILED
                    else each
                    for each in findings
                ]
    return findings
