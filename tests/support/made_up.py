"""Tasks and schedds that are written straight into the store, for tests of what shows them."""

import io
import time
import zipfile

from worker.contracts.condor import Listing
from worker.contracts.storage import Write
from worker.model.base import DAY, dump, replace
from worker.model.history import with_jobs
from worker.model.jobs import Attempt, JobState, Node, Resources, as_ranges
from worker.model.record import Event, Record, Round, RoundState, Step
from worker.model.request import Submitter, TaskRequest
from worker.model.states import Command, Status
from worker.model.waiting import FOR_JOBS
from worker.store import keys

ONE, TWO = "crab3@one.test", "crab3@two.test"
PARKED = Step(command=Command.RESUBMIT, turn=1, actions=("DagmanResubmitter",), parked=True)


def list_schedds(services, **jobs):
    ads = {name: {"Name": name, **jobs} for name in (ONE, TWO)}
    fresh = time.time() + DAY  # however long the test takes
    services.redis.set(keys.collector(None), dump(Listing(ads=ads, answered=fresh, asked=fresh)))


def workers_at_work(services):
    """Two of them, which started long ago and stay alive however long the test takes."""
    parts = dict.fromkeys(("main", "queue", "housekeeper", "step"), time.time() + DAY) | {"started": 1}
    beats = {f"{name}\n{part}": at for name in ("host:1", "host:2") for part, at in parts.items()}
    services.redis.zadd(keys.HEARTBEATS, beats)


def job(state, exit_code=None, message="", site="T2_XX_Big", result=None):
    used = {"memory_mb": 1430, "wall_s": 5400, "site": site, "result": result}
    attempts = () if exit_code is None else (Attempt(retry=0, exit_code=exit_code, message=message, **used),)
    placed = attempts or state == "running"
    return Node(asked=Resources(), state=JobState(state), site=site if placed else None, attempts=attempts)


def result_with_log(services, name, log):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logs/job_out.txt", log)
    return services.artifacts.of(name).put(packed.getvalue())


def name_of(request, user="alice"):
    return f"260101_120000:{user}_crab_{request}"


def task(services, name, status, jobs=(), **fields):
    now = time.time()
    user = fields.pop("user", name.partition(":")[2].partition("_")[0])
    events = (Event(now, "The task was accepted."),)
    record = Record(name=name, user=user, created=now, expires=now + 30 * DAY, status=status, events=events)
    nodes = {str(number): node for number, node in enumerate(jobs, 1)}
    if nodes:
        live = status is Status.SUBMITTED
        state = RoundState.STARTED if live else RoundState.ENDED
        round_ = Round(
            number=0, plan="0" * 64, size=len(nodes), state=state, schedd=ONE, cluster=7, token="t"
        )
        counts = {s.value: n for s in JobState if (n := sum(node.state is s for node in jobs))}
        record = replace(record, rounds=(replace(round_, jobs=as_ranges(nodes)),), counts=counts)
        record = with_jobs(record, 0, nodes, {})
        record = (
            replace(record, step=replace(PARKED, wait_code=FOR_JOBS), note="Following the jobs.")
            if live
            else record
        )
    request = TaskRequest(name=name, user=Submitter(name=user))
    services.store.create(
        Write(replace(record, **fields), nodes={0: nodes} if nodes else {}, request=request)
    )
    return name


def queued(services, name, why):
    step = replace(PARKED, command=Command.SUBMIT, actions=("DagmanSubmitter",))
    room = {"waiting_for": (ONE, TWO), "waiting_since": time.time()}
    return task(
        services, name, Status.QUEUED, step=step, note=f"Waiting for room at a schedd: {why}.", **room
    )
