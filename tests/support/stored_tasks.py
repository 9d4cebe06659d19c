"""Services on a Redis with no worker, and tasks of a given age and size in it."""

import random
import time

from tests.support.service import as_variables, clean_environment
from worker.contracts.storage import Write
from worker.model.base import DAY, dump, replace
from worker.model.record import Record, Step
from worker.model.request import Submitter, TaskRequest
from worker.model.states import Command, Status
from worker.services import Services
from worker.settings.loading import load_settings
from worker.store import keys

MB = 2**20
STEP = Step(command=Command.SUBMIT, turn=1)


def service(tmp_path, redis_url, **settings):
    env = clean_environment(
        **as_variables({"home": str(tmp_path / "home"), "redis_url": redis_url, **settings})
    )
    return Services(load_settings(env)), env


def request(name):
    return TaskRequest(name=name, user=Submitter(name="alice"))


def add(services, name, days_ago=0, *, log_mb=0, file_mb=0, **fields):
    """Store a task that last changed so long ago. Without a `step` it has ended."""
    fields = {"user": "alice", "status": Status.COMPLETED, **fields}
    record = Record(name=name, created=0, expires=2**33, **fields)
    record = services.store.create(Write(record, request=request(name), log=["x" * int(log_mb * MB)]))
    then = time.time() - days_ago * DAY
    services.redis.hset(keys.task(name), "record", dump(replace(record, updated=then)))
    services.redis.zadd(keys.ENDED, {name: then}, xx=True)
    services.artifacts.of(name).put(random.Random(name).randbytes(int(file_mb * MB)))
