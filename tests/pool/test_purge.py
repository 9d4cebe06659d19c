"""A purged task leaves nothing at its schedd."""

import pytest

from tests.support.pool import ONE
from tests.support.waiting import eventually
from worker.store import keys


@pytest.mark.long
def test_purge_removes_dags_and_spool_folders_once_the_schedd_answers(deploy, pool):
    service = deploy({"schedds": {"call_deadline_s": 5}})
    here = {"Debug": {"scheddName": ONE}}
    done, kept = (service.submit(service.task(**here)) for _ in range(2))
    killed, damaged = (service.submit(service.task("sleep 600", **here)) for _ in range(2))
    for name in (killed, damaged):
        eventually(lambda name=name: pool.nodes(name), "a job")
    service.services.commands.kill(killed)
    for name in (done, kept, killed):
        service.until(name, lambda record: record.ended and not record.files_on_their_way)
    service.services.redis.hset(keys.task(damaged), "record", "{")

    def queued(name):
        return pool.queue(f'CRAB_ReqName =?= "{name}"', ["ClusterId"], [ONE])

    names = (done, kept, killed, damaged)
    spools = {name: pool.folder / pool.dags(name)[0]["Iwd"].removeprefix("/pool/") for name in names}
    assert all(queued(name) and any(spool.iterdir()) for name, spool in spools.items())
    with pool.frozen(ONE):
        eventually(lambda: service.services.stats.get(ONE).unreachable, "the schedd to be missed")
        service.cli("purge", done, killed, "--yes")
        service.cli("purge", "--unreadable", damaged, "--yes")
    eventually(lambda: not service.services.redis.exists(keys.unwanted(ONE)), service.worker_log)

    assert [name for name in spools if queued(name)] == [kept]
    eventually(
        lambda: [name for name, spool in spools.items() if spool.exists()] == [kept], "the spool to go"
    )
