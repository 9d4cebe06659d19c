"""Gives the DAGs of running tasks fresh proxies. The jobs use their DAG's file."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from worker import clock
from worker.api import (
    CREDENTIALS,
    Credential,
    Expr,
    Record,
    RecurringAction,
    Retry,
    RoundState,
    Services,
    Settings,
    Submitter,
    TaskWorkerError,
    all_of,
    equals,
    get_logger,
    replace,
)
from worker.condor.dags import IS_DAG, IS_LIVE, IS_NODE, TOKEN
from worker.engine.each_task import for_each_task, only_this_task
from worker.store import keys

EXPIRY = "x509UserProxyExpiration"
WARNING = "The proxy of this task could not be renewed"
MIN_GAIN_S = 60


@dataclass(frozen=True)
class _Dag:
    task: Record
    round: int
    cluster: int
    expires: float


class RenewProxies(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float | None:
        needed = CREDENTIALS.load(settings.credentials.plugin).needed
        return settings.credentials.renew_interval_s if needed else None

    def subjects(self, services: Services) -> Sequence[str]:
        return services.store.watched_schedds()

    def run(self, services: Services, subject: str) -> None:
        credentials = services.plugin(CREDENTIALS, services.settings.credentials.plugin)
        for user, dags in _due(services, subject).items():
            fresh: Credential | TaskWorkerError | None = None
            for dag in dags:
                with only_this_task(services, dag.task.name, WARNING):
                    fresh = fresh or _fetched(credentials.renew, user)
                    if isinstance(fresh, Credential):
                        _send_proxy(services, subject, dag, fresh)
                    else:
                        _warn(services, dag, str(fresh))
        _update_job_ads(services, subject)


def _fetched(renew: Callable[[Submitter], Credential], user: Submitter) -> Credential | TaskWorkerError:
    try:
        return renew(user)
    except TaskWorkerError as error:
        return error


def _due(services: Services, schedd: str) -> dict[Submitter, list[_Dag]]:
    """Return the DAGs that need a new proxy, by user, so that each user's proxy is fetched once."""
    settings = services.settings.credentials
    with_proxy = all_of(IS_DAG, IS_LIVE, Expr(f"{EXPIRY} =!= undefined"))
    ads = services.condor.query(schedd, with_proxy, ["ClusterId", TOKEN, EXPIRY])
    in_ad = {(ad["ClusterId"], ad.get(TOKEN)): ad[EXPIRY] for ad in ads}
    redis: Any = services.redis
    due = defaultdict(list)

    def gather(name: str) -> None:
        record = services.store.require(name)
        for round_ in record.rounds:
            chain_ends = in_ad.get((round_.cluster, round_.token))
            if (
                round_.state != RoundState.STARTED
                or round_.schedd != schedd
                or not round_.cluster
                or not chain_ends
            ):
                continue
            # The ad gives the certificate's end, but the VOMS attributes may end sooner. At submission they
            # were good for at least min_hours.
            guaranteed = (round_.spooled_at or record.created) + settings.min_hours * 3600
            renewed_until = redis.get(keys.proxy(record.name, round_.number))
            expires = min(chain_ends, float(renewed_until or guaranteed))
            if expires < clock.now() + settings.renew_below_hours * 3600:
                due[services.store.request(record.name).user].append(
                    _Dag(record, round_.number, round_.cluster, expires)
                )

    for_each_task(services, services.store.watched(schedd), gather, WARNING)
    return due


def _send_proxy(services: Services, schedd: str, dag: _Dag, fresh: Credential) -> None:
    if fresh.proxy is None:
        return
    if fresh.expires is not None and fresh.expires < dag.expires + MIN_GAIN_S:
        _warn(services, dag, "No proxy that lasts longer can be had; renew your credential.")
        return
    log = get_logger().bind(task=dag.task.name)
    try:
        services.condor.refresh_proxy(schedd, dag.cluster, fresh.proxy)
    except Retry as error:
        log.warning(f"The new proxy did not reach cluster {dag.cluster}: {error}")
        return
    ends = fresh.expires or dag.task.expires
    services.redis.set(keys.proxy(dag.task.name, dag.round), ends, exat=int(dag.task.expires) + 1)
    _set_warning(services, dag.task.name, "")
    log.info(f"Gave cluster {dag.cluster} at {schedd} a new proxy.")


def _update_job_ads(services: Services, schedd: str) -> None:
    """Copy each DAG's expiry time to its jobs, which are matched and removed by the time in their own ads.

    HTCondor updates that only while a job runs. The schedd takes no new proxy for a job itself, since the
    file is not in that job's spool folder.
    """
    with_proxy = all_of(IS_LIVE, Expr(f"{TOKEN} =!= undefined && {EXPIRY} =!= undefined"))
    ends = {
        ad[TOKEN]: ad[EXPIRY]
        for ad in services.condor.query(schedd, all_of(IS_DAG, with_proxy), [TOKEN, EXPIRY])
    }
    jobs = services.condor.query(schedd, all_of(IS_NODE, with_proxy), [TOKEN, EXPIRY]) if ends else []
    for token in {ad[TOKEN] for ad in jobs if ad[EXPIRY] < ends.get(ad[TOKEN], 0)}:
        try:
            services.condor.edit(schedd, all_of(equals(TOKEN, token), IS_NODE, IS_LIVE), EXPIRY, ends[token])
        except Retry as error:
            get_logger().warning(f"Some jobs' ads still have the end of an old proxy: {error}")


def _warn(services: Services, dag: _Dag, cause: str) -> None:
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(dag.expires))
    warning = f"{WARNING}, and its jobs may fail from {when}. {cause}"
    if warning not in dag.task.warnings:
        _set_warning(services, dag.task.name, warning)
        get_logger().warning(warning, task=dag.task.name)


def _set_warning(services: Services, name: str, warning: str) -> None:
    """Replace the task's warning about its proxy. An empty `warning` removes it."""

    def change(record: Record) -> Record:
        others = tuple(text for text in record.warnings if text != record.proxy_warning)
        changed = replace(record, warnings=others, proxy_warning=warning).with_warnings(
            [warning] if warning else []
        )
        return record if changed == record else changed

    services.store.update(name, change)
