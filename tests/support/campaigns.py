"""Campaign files, and samples whose jobs stand as a test says."""

import json

import pytest

from actions.chained import note_round_input
from worker.api import Attempt, JobState, RoundState, Status, clock, ledger_of, replace
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.outcome import with_incomplete_jobs
from worker.model.history import with_jobs
from worker.planning import run_offline
from worker.settings.loading import merge


def write_campaign(folder, samples, name="skim", files=2, **sections):
    """Each sample reads `files` files of its own, one in each job. `samples` is names, or tables by name."""
    folder.mkdir(exist_ok=True)
    if not (folder / "job.sh").exists():
        (folder / "job.sh").write_text("#!/bin/bash\ntrue\n")
    tables = {
        sample: merge(
            {"Data": {"userInputFiles": [f"root://host//{sample}/{n}.root" for n in range(files)]}},
            samples[sample] if isinstance(samples, dict) else {},
        )
        for sample in samples
    }
    task = {
        "General": {"requestName": name},
        "JobType": {"scriptExe": "job.sh", "maxMemoryMB": 200, "outputFiles": ["out.txt"]},
        "Data": {"splitting": "FileBased", "unitsPerJob": 1},
        **({"Samples": tables} if tables else {}),
    }
    (folder / f"{name}.json").write_text(json.dumps(merge(task, sections)))
    return folder / f"{name}.json"


def end(desk, task, *endings):
    """As `desk.play`, and leave in the record what the polls and the last step leave there."""
    desk.play(task, *endings)
    nodes, ledger = desk.store.nodes(task, [0])[0], ledger_of(desk.services, task)

    def judged(record):
        record = with_incomplete_jobs(with_jobs(record, 0, nodes, {}), ledger)
        return record.with_failure("Jobs failed.", jobs_failed=True) if "failed" in record.counts else record

    desk.store.update(task, judged)


def start(desk, task, states, for_s):
    """Give a task a DAG that has run for `for_s` seconds. A number among `states` is a job's exit code."""
    planned, (_, nodes) = desk.planned(task)
    for (job_id, node), state in zip(nodes.items(), states, strict=True):
        code = state if isinstance(state, int) else 0
        attempts = (Attempt(retry=0, exit_code=code, message="it broke"),) if code else ()
        nodes[job_id] = replace(node, state=JobState.FAILED if code else state, attempts=attempts)
    desk.store.update(task, lambda record: replace(record, status=Status.QUEUED))

    def started(record):
        record = replace(record, status=Status.SUBMITTED, rounds=planned.rounds, artifacts=planned.artifacts)
        record = record.with_round(0, state=RoundState.STARTED, token="t", spooled_at=clock.now() - for_s)
        return Write(
            steps.park(with_jobs(record, 0, nodes, {}), "Following the jobs.", None, "jobs"), {0: nodes}
        )

    desk.store.update(task, started)


def prepared(desk, name):
    """Run the actions that find and split a task's input."""
    request, artifacts = desk.store.request(name), desk.services.artifacts.of(name)
    context = run_offline(request, desk.services, artifacts, before="SiteMatcher")
    note_round_input(context)
    return context


def play(desk, name, *endings):
    """As `desk.play`, for a task that reads another's outputs."""
    context = prepared(desk, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(desk, "planned", lambda _: (context.record, context.round_jobs()))
        return desk.play(name, *endings)
