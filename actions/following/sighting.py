"""What one poll has seen of one round."""

import hashlib
from dataclasses import dataclass

from worker.api import Ad
from worker.condor.dags import SEALED, JobStatus, has_a_process, has_started, is_paused


@dataclass(frozen=True)
class Sighting:
    """The ads of a round's DAG and its queued jobs.

    The record was read first, then the DAG, then the jobs. So a missing DAG has really left the queue, and a
    DAG that had ended can have no job that is not listed.
    """

    dag: Ad | None
    queued: dict[str, Ad]

    @property
    def dag_is_live(self) -> bool:
        """A removed or held DAGMan can still submit a job until its process is gone."""
        if self.dag is None:
            return False
        if self.dag["JobStatus"] == JobStatus.HELD and not self.dag.get(SEALED):
            return True
        return self.dag["JobStatus"] <= JobStatus.RUNNING or has_a_process(self.dag)

    @property
    def is_live(self) -> bool:
        return self.dag_is_live or bool(self.queued)

    @property
    def paused(self) -> str:
        if self.dag is None or not is_paused(self.dag):
            return ""
        return str(self.dag.get("HoldReason") or "no reason given")[:500]

    @property
    def is_steady(self) -> bool:
        """Whether the DAG is idle, running or paused, and so may stay as it is for a long time."""
        return self.dag is not None and (self.dag["JobStatus"] <= JobStatus.RUNNING or bool(self.paused))

    @property
    def has_started(self) -> bool:
        return bool(self.queued) or (self.dag is not None and has_started(self.dag))

    @property
    def ended_by_dagman(self) -> int:
        return sum((self.dag or {}).get(count) or 0 for count in ("DAG_NodesDone", "DAG_NodesFailed"))

    @property
    def digest(self) -> str:
        jobs = sorted((ad["ClusterId"], ad["JobStatus"]) for ad in self.queued.values())
        dag = [(self.dag or {}).get(name) for name in ("JobStatus", "NumJobStarts", "CurrentHosts")]
        return hashlib.sha1(repr((dag, self.paused, self.ended_by_dagman, jobs)).encode()).hexdigest()[:12]
