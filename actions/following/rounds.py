"""Brings one round's record up to date with what its schedd shows."""

import hashlib
import time
from dataclasses import dataclass

from actions.following.nodes import Ending, observed, unaccounted
from actions.following.spool import Spool, read_spool
from worker.api import (
    Ad,
    JobState,
    Nodes,
    Record,
    Round,
    RoundState,
    Services,
    Status,
    get_logger,
    job_histories,
    replace,
)
from worker.condor.dags import SEALED, JobStatus, awaits_spool, has_started
from worker.contracts.store import Write
from worker.engine import steps
from worker.model.history import count_states


@dataclass(frozen=True)
class Sighting:
    """A round at its schedd. The DAG was asked for before the nodes, and the record was read before both."""

    dag: Ad | None
    queued: dict[str, Ad]

    @property
    def dag_is_live(self) -> bool:
        """A removed or held DAGMan can still submit a job until its process is gone."""
        if self.dag is None:
            return False
        if self.dag["JobStatus"] == JobStatus.HELD and not self.dag.get(SEALED):
            return True
        return self.dag["JobStatus"] in (JobStatus.IDLE, JobStatus.RUNNING) or bool(
            self.dag.get("CurrentHosts")
        )

    @property
    def is_live(self) -> bool:
        return self.dag_is_live or bool(self.queued)

    @property
    def has_started(self) -> bool:
        return bool(self.queued) or (self.dag is not None and has_started(self.dag))

    @property
    def ended_by_dagman(self) -> int:
        return sum((self.dag or {}).get(count) or 0 for count in ("DAG_NodesDone", "DAG_NodesFailed"))

    @property
    def digest(self) -> str:
        jobs = sorted((ad["ClusterId"], ad["JobStatus"]) for ad in self.queued.values())
        return hashlib.sha1(repr((self.ended_by_dagman, jobs)).encode()).hexdigest()[:12]


def follow_round(services: Services, record: Record, round_: Round, sighting: Sighting) -> None:
    if round_.state is RoundState.COMMITTED and not record.kill:
        return  # DagmanSubmitter has yet to resolve it
    if round_.state is not RoundState.STARTED and not sighting.has_started and not record.kill:
        if _will_never_start(services, round_, sighting.dag):
            return _hand_back(services, record, round_)
        if sighting.is_live:
            return None
    if sighting.is_live and (round_.seen == sighting.digest or not sighting.has_started):
        return None

    known = services.store.nodes(record.name, [round_.number])[round_.number]
    behind = sighting.ended_by_dagman > sum(node.state.final for node in known.values())
    worth_reading = (
        not sighting.is_live or behind or unaccounted(known, sighting.queued, services.settings.jobs)
    )
    spool = None
    if worth_reading and round_.token and sighting.dag and has_started(sighting.dag):
        spool = read_spool(services, record, round_, known, last_time=not sighting.is_live)
    return _write(services, record.name, round_, sighting, spool)


def _will_never_start(services: Services, round_: Round, dag: Ad | None) -> bool:
    if dag is None or dag["JobStatus"] == JobStatus.REMOVED:
        return not round_.adopted
    return (
        awaits_spool(dag)
        and time.time() - (round_.spooled_at or 0) > services.settings.schedds.start_timeout_s
    )


def _hand_back(services: Services, record: Record, round_: Round) -> None:
    """DagmanSubmitter makes sure of it, and submits again."""

    def unresolved(record: Record) -> Record:
        if record.rounds[round_.number] != round_:
            return record
        record = record.with_round(round_.number, state=RoundState.COMMITTED)
        return steps.wake(
            record.with_event(f"The DAG of round {round_.number} did not start."), services.settings
        )

    services.dispatcher.update_and_wake(record.name, unresolved)


def _ending(record: Record, round_: Round, dag: Ad | None, spool: Spool | None) -> Ending:
    if record.kill:
        killed = record.kill is Status.KILLED
        return Ending(JobState.KILLED if killed else JobState.FAILED, "The task was stopped.")
    if dag is None:
        return Ending(JobState.FAILED, f"The DAG has vanished from {round_.schedd}, and its results with it.")
    if not round_.token and dag.get("ExitCode") == 0:
        return Ending(JobState.FINISHED, "The adopted DAG ended well; its outputs are wherever it put them.")
    if dag.get("ExitCode") == 2 and dag.get("CRAB_FailedNodeLimit") is not None:
        return Ending(JobState.FAILED, "The round was stopped, because most of its jobs so far had failed.")
    why = (spool and spool.errors) or dag.get("HoldReason") or dag.get("RemoveReason") or "no reason given"
    return Ending(JobState.FAILED, f"The DAG stopped before this job had ended: {why}")


def _write(services: Services, name: str, round_: Round, sighting: Sighting, spool: Spool | None) -> None:
    number, settings = round_.number, services.settings
    over = not sighting.is_live and (spool is None or spool.complete)

    def change(record: Record) -> Record | Write:
        current = record.rounds[number] if number < len(record.rounds) else None
        if current is None or not current.live or current.token != round_.token:
            return record
        rounds = services.store.nodes(name, range(len(record.rounds)))
        before = rounds[number]
        ending = _ending(record, round_, sighting.dag, spool) if over else None
        after = rounds[number] = observed(before, sighting.queued, spool, ending)
        unsettled = (spool and not spool.complete) or unaccounted(after, sighting.queued, settings.jobs)
        seen = "" if unsettled else sighting.digest
        if ending:
            changed = record.with_round(number, state=RoundState.ENDED, spool=spool.kept if spool else {})
            changed = changed.with_event(f"Round {number} has ended.")
        else:
            changed = record.with_round(number, state=RoundState.STARTED, seen=seen)
        if changed == record and after == before:
            return record
        if ending or _calls_for_a_decision(record, before, after):
            changed = steps.wake(changed, settings)
        return Write(replace(changed, counts=count_states(job_histories(changed, rounds))), {number: after})

    record = services.dispatcher.update_and_wake(name, change)
    if over:
        get_logger().info(f"Round {number} has ended.", task=name, jobs=record.counts)


def _calls_for_a_decision(record: Record, before: Nodes, after: Nodes) -> bool:
    ended = {
        node.state for job_id, node in after.items() if node.state.final and not before[job_id].state.final
    }
    return JobState.FAILED in ended or (bool(ended) and record.rounds[0].stage != "jobs")
