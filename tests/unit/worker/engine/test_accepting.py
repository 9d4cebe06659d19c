"""What the write that accepts a task claims: its folder, and the work of the task that it recovers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from worker.api import Refuse, Status, replace
from worker.client.submit import Checked, enqueue
from worker.contracts.services import FolderTaken, NameTaken
from worker.contracts.storage import Write
from worker.engine.commands import new_record
from worker.model.outputs import task_folder
from worker.model.request import OutputRequest, Payload, Submitter, TaskRequest
from worker.store import keys

STAMP = "270115_080000"
FOLDER = f"/store/group/top/Data/v1/{STAMP}"


def request(name, stamp=STAMP, user="alice", base="/store/group/top", primary="Data", tag="v1"):
    output = OutputRequest(destination="T2_CH_CERN", lfn_base=base, primary_dataset=primary, publish_name=tag)
    return TaskRequest(
        name=f"{stamp}:{user}_crab_{name}",
        user=Submitter(name=user),
        payload=Payload(output_files=("out.txt",)),
        output=output,
    )


def folder_given(desk, request):
    return task_folder(desk.store.request(enqueue(desk.services, Checked(request, [])).name), ())


def test_tasks_with_one_tag_and_second_get_a_folder_each(desk):
    requests = [request(f"era{n}", user=("alice", "bob")[n % 2]) for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        folders = threads.map(lambda one: folder_given(desk, one), requests)
    assert sorted(folders) == [f"{FOLDER[:-1]}{second}" for second in range(8)]
    assert folder_given(desk, request("other", tag="v10")) == f"/store/group/top/Data/v10/{STAMP}"


def test_a_name_that_a_front_end_has_fixed_is_refused(desk):
    submit = desk.services.commands.submit
    submit(request("a", tag="v1-" + "a" * 32))
    with pytest.raises(FolderTaken, match=f"{FOLDER}/.*outputDatasetTag"):
        submit(request("b", tag="v1-" + "b" * 32))
    with pytest.raises(NameTaken):
        submit(request("a"))
    assert len(desk.store.names()) == 1


@pytest.mark.parametrize("is_earlier", [False, True])
@pytest.mark.parametrize("is_purged", [False, True])
def test_a_folder_stays_taken(desk, is_earlier, is_purged):
    first = request("a")
    if is_earlier:  # stored by a release that made no claims
        record = desk.store.create(Write(new_record(first, desk.services.settings), request=first))
    else:
        record = desk.services.commands.submit(first)
    if is_purged:
        assert desk.store.delete(record)
    assert folder_given(desk, request("a" if is_purged else "b")) == f"{FOLDER[:-1]}1"


@pytest.mark.parametrize(
    "inner",
    [
        {"base": f"{FOLDER}/0000"},
        {"base": "/store//group/top/Data/v1/", "primary": STAMP, "tag": "0000"},
        {"base": "/store/group/top/Data", "primary": "v1", "tag": STAMP},
    ],
)
def test_no_folder_lies_within_another(desk, inner):
    folder_given(desk, request("inner", **inner))
    assert folder_given(desk, request("outer")) == f"{FOLDER[:-1]}1"
    desk.services.redis.delete(keys.FOLDERS)
    desk.services.redis.zadd(keys.FOLDERS, {f"{FOLDER}/": 0})
    with pytest.raises(Refuse, match=f"within {FOLDER}/.*outLFNDirBase"):
        folder_given(desk, request("second", stamp="270116_080000", **inner))


def test_tasks_that_an_earlier_release_gave_one_folder_do_not_run_again(desk):
    requests = [request("a"), request("b"), request("c", tag="v2")]
    for one in requests:
        failed = replace(new_record(one, desk.services.settings), status=Status.SUBMITFAILED)
        desk.store.create(Write(failed, request=one))
    for one in requests[:2]:
        assert f"shares the folder {FOLDER}/" in desk("resubmit", one.name, status=2).err
    desk("resubmit", requests[2].name)


def test_of_several_recoveries_at_once_one_comes_to_be(desk):
    old = desk.store.get(desk.play(desk.submit("old"), 3))

    def recover(number):
        try:
            return desk.services.commands.submit(request(f"r{number}", tag=f"t{number}"), recovers=old)
        except Refuse:
            return None

    with ThreadPoolExecutor(8) as threads:
        [heir] = filter(None, threads.map(recover, range(8)))
    assert (desk.store.get(old.name).recovered_as, heir.recovers) == (heir.name, old.name)
    assert len(desk.store.names()) == 2


def test_a_recovery_that_is_not_stored_takes_nothing_over(desk):
    old = desk.store.get(desk.play(desk.submit("old"), 3))
    desk.services.commands.submit(request("a"))
    with pytest.raises(FolderTaken):
        desk.services.commands.submit(request("b"), recovers=old)
    assert desk.store.get(old.name) == old


def test_the_hand_over_outlasts_the_recovery(desk):
    old = desk.play(desk.submit("old", jobs=2), 0, 3)
    new = desk.client.recover(old)
    assert desk.store.delete(desk.store.get(new))
    with pytest.MonkeyPatch.context() as patch:
        later = desk.store.get(old).updated + 3600
        patch.setattr("worker.clock.now", lambda: later)
        for verb in ("resubmit", "recover"):
            assert f"already recovered as {new}" in desk(verb, old, status=2).err


@pytest.mark.parametrize(("status", "verb"), [(Status.SUBMITFAILED, "restart"), (Status.UPLOADED, "proceed")])
def test_an_expired_task_does_not_start_again(desk, status, verb):
    name = desk.submit("a")
    desk.store.update(name, lambda r: Write(replace(r, status=status, step=None, expires=1), corrects=True))
    with pytest.raises(Refuse, match="end of its life"):
        getattr(desk.services.commands, verb)(name)
