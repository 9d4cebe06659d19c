"""Reads the DAGs that the release dd6e964 submitted, whose spool folders have layout 1.

Such a DAG cannot be told which jobs a user has killed, so those are removed as they enter the queue.
"""

import dataclasses
import re
from collections.abc import Container

from actions.dag import names
from actions.following.attempts import Reading, verdicts_in
from actions.following.spool import Spool
from worker.api import Ad, Record, Round, Services, replace
from worker.condor.dags import TOKEN
from worker.model.record import RoundCopy

_NODE_FAILED = 6
_NODE_STATUS = re.compile(r'Node = "Job([\d-]+)";\s*NodeStatus = (\d+);')


def has_layout_1(round_: Round) -> bool:
    return round_.layout == 1


def read_layout_1_journal(spool: Spool, queued: Container[str], *, over: bool) -> Reading:
    """The journal is a single file. DAGMan may still retry a job that it lists as failed.

    So a failure counts only when DAGMan's node status file agrees, or when the DAG is `over`.
    """
    files = {path.name: path.read_bytes() for path in spool.files([names.NODE_STATE, names.JOURNAL])}
    statuses = _NODE_STATUS.findall(files.get(names.NODE_STATE, b"").decode(errors="replace"))
    failed = {job_id for job_id, status in statuses if int(status) == _NODE_FAILED and job_id not in queued}
    verdicts = [
        # That POST script copied the job's report, and a pack's id becomes part of a file's name.
        dataclasses.replace(verdict, attempt=replace(verdict.attempt, pack=None))
        for verdict in verdicts_in(files.get(names.JOURNAL, b""))
        if verdict.word != "failed" or over or verdict.id in failed
    ]
    return Reading(verdicts, spool.round.journal_at)


def layout_1_round_copy(services: Services, record: Record, dag: Ad) -> RoundCopy | None:
    """The DAG's ad names no bundle, so the DAG can be matched only with the record's own unsent round."""
    round_ = record.unsent_round
    if round_ is None or round_.number != dag.get("CRAB_Attempt"):
        return None
    if dag[TOKEN] not in (round_.token, *record.retired_tokens):
        return None
    return RoundCopy(round=round_, nodes=services.store.nodes(record.name, [round_.number])[round_.number])
