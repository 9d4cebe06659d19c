"""Finds a task's DAGs at all the schedds, whatever its record says."""

from worker.condor.dags import BUNDLE, IS_DAG, TOKEN
from worker.condor.writer import all_of, equals
from worker.contracts.services import Services
from worker.errors import Retry
from worker.logs import get_logger
from worker.model.ads import Ad

Found = tuple[str, Ad]
"""A schedd, and a DAG there."""

ATTRIBUTES = (
    *("ClusterId", "JobStatus", "HoldReasonCode", "NumJobStarts", "QDate"),
    *("CRAB_DAGType", "CRAB_Attempt", TOKEN, BUNDLE),
)


def dags_of_task(services: Services, name: str, collector: str | None, own: str | None = None) -> list[Found]:
    """Ask all the schedds that answer. `own` must."""
    listed = services.stats.get_many(sorted(services.directory.schedds(collector)))
    others = [schedd for schedd, stats in listed.items() if not stats.unreachable and schedd != own]
    constraint = all_of(equals("CRAB_ReqName", name), IS_DAG)
    answers = services.condor.query_each([own, *others] if own else others, constraint, ATTRIBUTES)
    dags = []
    for schedd, answer in answers.items():
        if not isinstance(answer, Retry):
            dags += [(schedd, ad) for ad in answer]
        elif schedd == own:
            raise answer
        else:
            get_logger().warning(f"Could not ask for other DAGs of this task: {answer}", task=name)
    return dags
