"""Removes what is no longer needed.

Expire deletes the records and artifacts of old tasks, and measures the free space. SweepStrays removes
uncommitted DAGs and those of deleted tasks. TidySpools frees the spool folders of DAGs whose results are
stored; the DAGs stay in the queue.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from actions.dag import names
from actions.dag.tidy_job import submit_tidy_job
from actions.following.collect import STORED
from actions.following.poll import with_tokens
from worker.api import (
    MB,
    Ad,
    Expr,
    Record,
    RecurringAction,
    Retry,
    Services,
    Settings,
    all_of,
    equals,
    get_logger,
)
from worker.condor.dags import COLLECTED, IS_DAG, NEVER_SPOOLED, TOKEN
from worker.condor.writer import literal
from worker.engine.cleanup import Cleanup
from worker.engine.each_task import only_this_task
from worker.model.base import DAY
from worker.store import keys
from worker.store.deleted import Deletions, UnwantedDags

EXPIRED_PER_RUN = 1000

DELETED_PER_RUN = 200

TIDIED = "CRAB_RoundTidied"
"""The mark in the ad of a DAG whose spool folder is dealt with."""
TIDIED_PER_RUN = 200
WORTH_A_JOB = MB
"""A smaller spool folder is left as it is."""
LOG_BYTES = 10_000
"""The guessed size of an attempt's logs."""


class Expire(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def run(self, services: Services, subject: str) -> None:
        cleanup, keep_days = Cleanup(services), services.settings.engine.keep_days
        # Delete from Redis first, so that its memory is freed even while the artifact store is down.
        why = f"it had expired, {keep_days:g} days after its last change"
        for family in islice(cleanup.ended(keep_days), EXPIRED_PER_RUN):
            with only_this_task(services, family[0].name, "It has expired, and was not deleted"):
                for name in cleanup.delete(family, why):
                    get_logger().info("Deleted an expired task.", expired=name)
        cleanup.free_space_in_redis()
        try:
            try:
                daily = bool(services.redis.set(keys.ORPHANS_SOUGHT, 1, nx=True, ex=DAY))
                if daily:
                    cleanup.discard_orphans(max(keep_days, 1))
                cleanup.delete_files()
                services.artifacts.remove_partial_files(everywhere=daily)
            finally:
                cleanup.free_space_in_store()
        except OSError as error:
            raise Retry(f"The artifact store failed: {error}") from error


class SweepStrays(RecurringAction):
    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return services.directory.listed()

    def run(self, services: Services, subject: str) -> None:
        if services.stats.get(subject).unreachable:
            return
        unspooled = all_of(IS_DAG, NEVER_SPOOLED, Expr(f"{TOKEN} =!= undefined"))
        for ad in services.condor.query(subject, unspooled, [TOKEN, "CRAB_ReqName", "ClusterId"]):
            name = str(ad.get("CRAB_ReqName"))
            with only_this_task(services, name, "A DAG that can never start was not removed"):
                _sweep(services, subject, name, ad)
        _sweep_deleted(services, subject)


def _sweep(services: Services, schedd: str, name: str, dag: Ad) -> None:
    record = services.store.get(name)
    # Remove only retired tokens. Any other DAG may be about to get its files, or be another service's.
    if record and dag[TOKEN] in record.retired_tokens:
        services.condor.remove(schedd, all_of(equals(TOKEN, dag[TOKEN]), NEVER_SPOOLED), "Never committed")
        get_logger().info(
            f"Removed cluster {dag['ClusterId']} from {schedd}: it could never start.", task=name
        )


def _sweep_deleted(services: Services, schedd: str) -> None:
    """Remove the DAGs of deleted tasks, which also frees their spool folders.

    A task stays on the schedd's list of deleted tasks until the schedd shows none of its jobs.
    """
    deletions = Deletions(services.redis)
    if not (unwanted := deletions.unwanted(schedd, DELETED_PER_RUN)):
        return
    named = Expr(f"member(CRAB_ReqName, {literal([dags.task for dags in unwanted])})")
    ads = services.condor.query(schedd, all_of(named, Expr(f"isString({TOKEN})")), [TOKEN, "CRAB_ReqName"])
    gone = []
    for dags in unwanted:
        with only_this_task(services, dags.task, "The DAGs of this deleted task were not removed"):
            if tokens := _tokens_to_remove(services, dags, ads):
                # An ended DAG would stay until the end of its task's life.
                services.condor.edit(schedd, with_tokens(tokens), "LeaveJobInQueue", False)
                services.condor.remove(schedd, with_tokens(tokens), "Its task was deleted")
            else:
                gone.append(dags)
    deletions.forget(schedd, gone)


def _tokens_to_remove(services: Services, dags: UnwantedDags, ads: list[Ad]) -> list[str]:
    tokens = {ad[TOKEN] for ad in ads if ad["CRAB_ReqName"] == dags.task}
    if dags.tokens:
        return sorted(tokens.intersection(dags.tokens))
    # A new task may have this name. Check after the query, so that none of its DAGs is removed.
    return [] if services.store.get(dags.task) else sorted(tokens)


class TidySpools(RecurringAction):
    """HTCondor has no call that deletes a spooled file, so a small job at the schedd does it."""

    def period(self, settings: Settings) -> float:
        return settings.engine.cleanup_interval_s

    def subjects(self, services: Services) -> Sequence[str]:
        return services.directory.listed()

    def run(self, services: Services, subject: str) -> None:
        if services.stats.get(subject).unreachable:
            return
        untidy = all_of(IS_DAG, Expr(f"{COLLECTED} =?= true && {TIDIED} =!= true"))
        ads = services.condor.query(subject, untidy, [TOKEN, "CRAB_ReqName", "Iwd", "TransferInputSizeMB"])
        known = {
            record.name: record for record in services.store.get_many({ad["CRAB_ReqName"] for ad in ads})
        }
        done = [ad for ad in ads if ad["CRAB_ReqName"] in known and _is_stored(known[ad["CRAB_ReqName"]], ad)]
        lines: list[str] = []
        for ad in done[:TIDIED_PER_RUN]:
            with only_this_task(services, ad["CRAB_ReqName"], "Its spool folder was not freed"):
                lines += _tidy_list(services, known[ad["CRAB_ReqName"]], ad)
        if lines:
            submit_tidy_job(services, subject, lines)
        if done:
            tokens = with_tokens([ad[TOKEN] for ad in done[:TIDIED_PER_RUN]])
            services.condor.edit(subject, all_of(IS_DAG, tokens), TIDIED, True)


def _is_stored(record: Record, dag: Ad) -> bool:
    """Whether the record has the DAG's results. The DAG's mark is not enough, as Redis may be restored."""
    return any(r.token == dag.get(TOKEN) and not r.watched and not r.uncollected for r in record.rounds)


def _tidy_list(services: Services, record: Record, dag: Ad) -> Iterator[str]:
    number = next(round_.number for round_ in record.rounds if round_.token == dag[TOKEN])
    nodes = services.store.nodes(record.name, [number]).get(number, {})
    stored = [
        (job_id, attempt) for job_id, node in nodes.items() for attempt in node.attempts if attempt.result
    ]
    size = sum(LOG_BYTES + (attempt.output_bytes or 0) for _, attempt in stored)
    if size + (dag.get("TransferInputSizeMB") or 0) * MB >= WORTH_A_JOB:
        yield f"folder {dag['Iwd']}\n"
        by_file = defaultdict(list)
        for job_id, attempt in stored:
            where = f"{job_id}={attempt.result}" if attempt.pack else str(attempt.result)
            by_file[names.result(attempt.pack or job_id, attempt.retry)].append(where)
        yield from (f"{name} {STORED.format(' '.join(places))}" for name, places in by_file.items())
