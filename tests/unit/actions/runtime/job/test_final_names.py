"""A final name at a storage site holds a whole file of a job that succeeded, or nothing."""

import threading
from functools import partial

import pytest

from tests.support.stageout import BOTH, FOLDER, SCRIPT, commands, retries
from tests.support.stageout import disk as disk
from tests.support.stageout import slot as slot
from tests.support.waiting import eventually
from tests.support.webdav import scripted_door, stored_files, webdav_server

pytestmark = pytest.mark.slow

EARLIER = "echo old > a.root; echo older > b"


def with_continuations(count):
    names = ["a.root", *(f"a{number:03d}.root" for number in range(1, count + 1))]
    files = "".join(f"<File><PFN>{name}</PFN></File>" for name in names)
    report = f"echo '<FrameworkJobReport>{files}</FrameworkJobReport>' > FrameworkJobReport.xml"
    return f"{SCRIPT}; touch {' '.join(names)}; {report}"


def visible(disk):
    return {lfn: content for lfn, content in stored_files(disk).items() if "/." not in lfn}


def last_rename(environ):
    return environ["REQUEST_METHOD"] == "MOVE" and environ["HTTP_DESTINATION"].endswith("/b_7")


@pytest.mark.parametrize("by_command", [False, True])
def test_a_second_run_replaces_all_files_of_the_first(slot, disk, by_command):
    with webdav_server(disk) as url:
        again = partial(slot, str(disk), **commands()) if by_command else partial(slot, url)
        first = again(script=with_continuations(3)).run()
        assert {file.lfn for file in first.files.outputs} == set(stored_files(disk))
        assert len(first.files.outputs) == 5
        assert again(script=with_continuations(1)).run().status == 0
        assert stored_files(disk) == {**BOTH, f"{FOLDER}/0000/a001_7.root": b""}
        assert again(script=with_continuations(0)).run().status == 0
    assert stored_files(disk) == BOTH


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("step", ["copy", "rename"])
def test_a_run_that_fails_leaves_the_site_as_it_was(slot, disk, earlier, step):
    refusals = []

    def meddle(environ):
        last_copy = environ["REQUEST_METHOD"] == "PUT" and "b_7" in environ["PATH_INFO"]
        return refusals and (last_copy if step == "copy" else last_rename(environ)) and refusals.pop()

    with webdav_server(disk, meddle=meddle) as url:
        if earlier:
            slot(url, script=f"{with_continuations(2)}; {EARLIER}").run()
        before = stored_files(disk)
        refusals.append(("403 Forbidden", []))
        assert slot(url, script=with_continuations(1)).run().report.exit_code == 60322
    assert stored_files(disk) == before and len(before) == 4 * earlier


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_job_that_is_stopped_in_a_copy_has_touched_no_final_name(slot, disk, tmp_path, how):
    slot(str(disk), script=EARLIER, **commands()).run()
    before = stored_files(disk)
    half = f"""head -c 2 "$0" > "$1"; [ -z "${{0##*.root}}" ] && exit
        touch {tmp_path}/begun; while kill -0 $PPID; do sleep 0.05; done"""
    process = slot(str(disk), **commands(half)).start()
    eventually((tmp_path / "begun").exists)
    getattr(process, how)()
    assert process.wait(60) != 0
    assert (stored_files if how == "terminate" else visible)(disk) == before


def test_a_job_that_is_stopped_in_a_rename_puts_the_earlier_files_back(slot, disk):
    processes = []

    def meddle(environ):
        if processes and last_rename(environ):
            processes.pop().terminate()

    with webdav_server(disk, meddle=meddle) as url:
        slot(url, script=EARLIER).run()
        before, job = stored_files(disk), slot(url)
        processes.append(process := job.start())
        assert job.finish(process).report.exit_code == 50669
    assert stored_files(disk) == before


def test_a_copy_that_cannot_be_checked_gets_no_final_name(slot, disk):
    def answer(request):
        return (
            request.reply(200, {"Content-Length": ""})
            if request.command == "HEAD"
            else request.redirect(storage)
        )

    with webdav_server(disk) as storage, scripted_door(answer) as url:
        report = slot(url).run().report
    assert report.exit_code == 60307 and "cannot be checked" in report.message and not stored_files(disk)


def test_a_rename_whose_reply_is_lost_has_been_made(slot, disk):
    lost = threading.Event()

    def answer(request):
        if request.command == "MOVE" and request.path.endswith(".part") and not lost.is_set():
            source = disk / request.path[1:]
            source.rename(source.with_name(request.headers["Destination"].rpartition("/")[2]))
            return lost.set()
        return request.redirect(storage)

    with webdav_server(disk) as storage, scripted_door(answer) as url:
        outcome = slot(url).run()
    assert (outcome.status, retries(outcome), stored_files(disk)) == (0, 1, BOTH)
