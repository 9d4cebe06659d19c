"""What `taskworker doctor` says about claiming, the old TaskWorker, and the route of `crab status`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

import httpx

from plugins.crabserver.clients import UnclearServerError, UnknownTask, clients_of
from plugins.crabserver.routing import RECENT_MIN, taken_by_others
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import Store
from plugins.crabserver.web_folder import PROBE, STATUS_CACHE
from worker.api import (
    Ad,
    Finding,
    Retry,
    Services,
    Verdict,
    all_of,
    clock,
    connection_fault,
    equals,
    https_client,
)

_TOKEN, _PROXY_ENDS, _TASK_ENDS = "CRAB_SubmitToken", "x509UserProxyExpiration", "CRAB_TaskEndTime"
_RUNNING, _GONE = 2, (3, 4)
_PATIENCE_S = 600
_LOW_PROXY_H = 6
"""The old worker looks every 12 hours, and renews a proxy that has less than 24 left."""
_SAMPLES = 3


def findings(services: Services) -> Iterator[Finding]:
    settings = services.settings.of(CrabserverSettings)
    yield _claiming(services)
    if settings.beside:
        yield _old_worker(services, settings.beside)
    dags = _dags(services)
    if old := [
        ad for ads in dags.values() for ad in ads if _TOKEN not in ad and ad["JobStatus"] not in _GONE
    ]:
        yield _old_tasks(old, settings.beside)
    if settings.web_url:
        for schedd, ads in dags.items():
            yield _status_route(services, f"crab status {schedd}", ads, settings.web_url.rstrip("/"))


def _claiming(services: Services) -> Finding:
    if not services.settings.of(CrabserverSettings).claim:
        remedy = "Once no other TaskWorker claims rows, set crabserver.claim = true. See docs/migrating.md."
        return Finding("claiming", Verdict.WARNING, "We claim no new task or command.", remedy)
    if problem := taken_by_others(services):
        remedy = (
            f"Restart that TaskWorker with is_canary = True. This check passes {RECENT_MIN} minutes later."
        )
        return Finding("claiming", Verdict.FAILED, problem, remedy)
    return Finding("claiming", Verdict.OK, "No other TaskWorker has lately claimed a new task.")


def _old_worker(services: Services, name: str) -> Finding:
    rest, store = clients_of(services).rest, Store(services)
    if not (tasks := rest.records("SUBMITTED", 1, name) or rest.records("KILLED", 1, name)):
        remedy = "Set crabserver.old_worker to the `name` in the old TaskWorker's configuration."
        return Finding("old worker", Verdict.FAILED, f"{name} has submitted no recent task.", remedy)
    try:
        # Like a handover, this is allowed only to the task's owner and to operators. It writes nothing.
        rest.get("cache", subresource="download", objecttype="twlog", taskname=tasks[0]["tm_taskname"])
    except UnclearServerError as error:
        remedy = "Give tls.certificate the role operator in the group crab3."
        return Finding("old worker", Verdict.FAILED, f"We may not hand rows over: {error}", remedy)
    waiting = [
        row["tm_task_command"]
        for row in rest.records("HOLDING", 1000, name)
        if store.handover(row["tm_taskname"]) < clock.now() - _PATIENCE_S
    ]
    if waiting:
        return Finding(
            "old worker",
            Verdict.WARNING,
            f"{len(waiting)} command(s), {waiting.count('KILL')} of them kills, have waited for {name} for "
            f"over {_PATIENCE_S // 60} minutes.",
            "Start it. If it is stopped for good, set crabserver.old_worker_stopped = true.",
        )
    share = services.settings.of(CrabserverSettings).share_percent
    return Finding("old worker", Verdict.OK, f"Nothing waits long for {name}. Our share is {share}%.")


def _dags(services: Services) -> dict[str, list[Ad]]:
    """Return both workers' DAGs, newest first. The checks of the schedds report those that do not answer."""
    instance = str(services.settings.of(CrabserverSettings).url).rstrip("/").rpartition("/")[2]
    answers = services.condor.query_each(
        services.directory.listed(),
        all_of(equals("CRAB_DAGType", "BASE"), equals("CRAB_DbInstance", instance)),
        ("CRAB_ReqName", "JobStatus", "QDate", _TOKEN, _PROXY_ENDS, _TASK_ENDS),
    )
    return {
        schedd: sorted(ads, key=lambda ad: -ad["QDate"])
        for schedd, ads in answers.items()
        if not isinstance(ads, Retry)
    }


def _old_tasks(dags: Sequence[Ad], old_worker: str | None) -> Finding:
    end = time.strftime("%F", time.gmtime(max(ad.get(_TASK_ENDS, 0) for ad in dags)))
    detail = f"{len(dags)} task(s) of CRAB's TaskWorker can still run, until {end} at the latest."
    if not old_worker:
        remedy = "Only that TaskWorker renews their proxies and resubmits their jobs. See docs/migrating.md."
        return Finding("old tasks", Verdict.WARNING, detail, remedy)
    limit = clock.now() + 3600 * _LOW_PROXY_H
    if low := [ad for ad in dags if ad["JobStatus"] == _RUNNING and ad.get(_PROXY_ENDS, limit) < limit]:
        detail += f" {len(low)} have under {_LOW_PROXY_H} hours of proxy, such as {low[0]['CRAB_ReqName']}."
        remedy = f"Check that {old_worker} runs RenewRemoteProxies, and look for that task in its log."
        return Finding("old tasks", Verdict.WARNING, detail, remedy)
    return Finding("old tasks", Verdict.OK, detail)


def _status_route(services: Services, check: str, dags: Sequence[Ad], web_url: str) -> Finding:
    """Fetch what the client fetches, for both workers' tasks. Until we have one there, fetch the probe."""
    ours = _folders(services, [ad for ad in dags if _TOKEN in ad], web_url)
    old = _folders(services, [ad for ad in dags if _TOKEN not in ad], web_url)
    if not (ours or old):
        return Finding(check, Verdict.SKIPPED, "The schedd has no task whose address crabserver could give.")
    ours = ours or [f"{old[0].rsplit('/', 2)[0]}/{PROBE}"]
    if problem := _fetch_any(services, ours):
        remedy = (
            "That address must lead to `taskworker web`, and web_readers must list tls.certificate's subject."
        )
        return Finding(check, Verdict.FAILED, f"Our tasks have no status: {problem}", remedy)
    # Without an address from crabserver the client goes straight to the schedd, which is no concern of ours.
    if problem := _fetch_any(services, [folder for folder in old if not folder.startswith(web_url)]):
        remedy = "That address must lead to the schedd's own web server, which passes only our tasks on."
        return Finding(check, Verdict.FAILED, f"The old TaskWorker's tasks have no status: {problem}", remedy)
    return Finding(check, Verdict.OK, f"The client's route works: {ours[0].rsplit('/', 2)[0]}")


def _folders(services: Services, dags: Sequence[Ad], web_url: str) -> list[str]:
    """Return some tasks' web folders. The row's own address is never used, since its owner can change it."""
    folders = []
    for name in [*dict.fromkeys(ad["CRAB_ReqName"] for ad in dags)][:_SAMPLES]:
        with suppress(UnknownTask):
            proxied = clients_of(services).rest.get("task", subresource="webdirprx", workflow=name)
            user = name.partition(":")[2].partition("_")[0]
            folders += proxied or [f"{web_url}/{user}/{name}"]
    return [folder for folder in folders if folder != "None"]


def _fetch_any(services: Services, folders: Sequence[str]) -> str | None:
    """Return what went wrong, unless one of the folders has a status. Like the client, follow no redirect."""
    problem = None
    with https_client(services.settings.tls, services.settings.of(CrabserverSettings).timeout_s) as client:
        for url in (f"{folder}/{STATUS_CACHE}" for folder in folders):
            try:
                with client.stream("GET", url) as response:
                    if response.status_code == 200:
                        return None
                    problem = f"{url} answers with {response.status_code}."
            except httpx.RequestError as error:
                problem = f"{url} does not answer: {connection_fault(error)}"
    return problem
