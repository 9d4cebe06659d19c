"""A user's desk: a real Redis with no worker, tasks whose jobs have ended as a test says, and commands."""

import io
import itertools
import json
import os
import re
import shlex
import sys
import zipfile
import zlib
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

from tests.support.service import write_task
from worker.api import Attempt, Client, JobState, RoundState, Status, job_histories, replace
from worker.cli.main import main
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.admission import admitted
from worker.model.history import count_states
from worker.planning import dry_run
from worker.store.workers import publish


@dataclass
class Said:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def advice(self):
        """The commands that it suggests, ready to be typed."""
        found = re.findall(r"(?m)^  taskworker (.*)|`taskworker ([^`]*)`", self.out + self.err)
        return [shlex.split(listed or inline) for listed, inline in found]


def packed(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def returned(files):
    """What a job's report says of the outputs among these files of its result."""
    contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    return [
        {"name": name.removeprefix("outputs/"), "size": len(data), "adler32": f"{zlib.adler32(data):08x}"}
        for name, data in contents.items()
        if name.startswith("outputs/")
    ]


class Desk:
    def __init__(self, folder, redis_url, monkeypatch):
        for name in [name for name in os.environ if name.startswith("TASKWORKER_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("TASKWORKER_HOME", str(folder / "home"))
        monkeypatch.setenv("TASKWORKER_REDIS_URL", redis_url)
        monkeypatch.setenv("LOGNAME", "alice")
        monkeypatch.chdir(folder)
        self.folder = folder
        self.warnings = []
        self.client = Client(warn=self.warnings.append)
        self.services, self.store = self.client.services, self.client.services.store
        publish(self.services.redis, self.services.settings)  # as a worker has, that ran earlier
        self._numbers = itertools.count()

    def __call__(self, *words, status=0, answer=""):
        """Type a command, in this process."""
        out, err, ended = io.StringIO(), io.StringIO(), 0
        typed = patch.multiple(sys, argv=["taskworker", *map(str, words)], stdin=io.StringIO(answer))
        with typed, patch("signal.signal"), redirect_stdout(out), redirect_stderr(err):
            try:
                main()
            except SystemExit as leaving:
                ended = leaving.code or 0
        assert ended == status, out.getvalue() + err.getvalue()
        return Said(out.getvalue(), err.getvalue())

    def file(self, request, jobs=1, **sections):
        folder = self.folder / f"task{next(self._numbers)}"
        return write_task(folder, jobs=jobs, General={"requestName": request}, **sections)

    def submit(self, request, jobs=1, user="alice", **sections):
        with patch.dict(os.environ, LOGNAME=user):
            return self.client.submit(self.file(request, jobs, **sections))

    def planned(self, name):
        """Return the record and the nodes that the first actions of a worker would make."""
        context = dry_run(self.store.request(name), self.services.settings, self.services.artifacts.of(name))
        return context.record, context.round_jobs()

    def play(self, name, *endings, **fields):
        """End a task's jobs. An ending is an exit code, or an Attempt's fields and its result's `files`."""
        planned, (_, nodes) = self.planned(name)
        for (job_id, node), ending in zip(nodes.items(), endings, strict=True):
            facts = dict(ending) if isinstance(ending, dict) else {"exit_code": ending}
            files = facts.pop(
                "files", {f"outputs/out_{job_id}.txt": name, "logs/job_out.txt": f"log {job_id}"}
            )
            put = self.services.artifacts.of(name).put
            report = {key: facts.pop(key) for key in ("skipped", "inputs", "outputs") if key in facts}
            report |= {"lumis": facts.get("lumis"), "returned": returned(files)}
            stored = {"result": put(packed(files)), "report": put(json.dumps(report).encode())}
            attempt = Attempt(**{"retry": 0, "exit_code": 0, "condor_id": f"{job_id}.0", **stored, **facts})
            state = JobState.FAILED if attempt.exit_code else JobState.FINISHED
            nodes[job_id] = replace(node, state=state, attempts=(attempt,), site=attempt.site)
        for status in (Status.QUEUED, Status.SUBMITTED):
            self.store.update(name, lambda record, status=status: replace(record, status=status))

        request = admitted(self.store.request(name), self.services.settings)

        def ended(record):
            record = replace(record, rounds=planned.rounds, artifacts=planned.artifacts, **fields)
            record = record.with_round(0, state=RoundState.ENDED, token="t")
            counts = count_states(job_histories(record, {0: nodes}))
            status = Status.FAILED if "failed" in counts else Status.COMPLETED
            return Write(steps.end(replace(record, counts=counts), status), {0: nodes}, request)

        self.store.update(name, ended)
        return name
