"""Which errors of a transfer are tried again, and how a job ends when they last."""

import socket
import threading

import pytest

from tests.support.stageout import BOTH, all_words, commands, retries
from tests.support.stageout import disk as disk
from tests.support.stageout import slot as slot
from tests.support.waiting import eventually
from tests.support.webdav import scripted_door, stored_files, webdav_server

pytestmark = pytest.mark.slow

LARGE = "head -c 30000000 /dev/zero > a.root; touch b"


@pytest.mark.parametrize(
    ("method", "status", "headers", "code", "tries", "words"),
    [
        ("PUT", "503 Busy", [], 60307, 3, "503 Service Unavailable"),
        ("PUT", "400 Bad Request", [], 60307, 1, "400 Bad Request"),
        ("PUT", "307 To Nowhere", [], 60307, 1, "307"),
        ("PUT", "403 Forbidden", [], 60322, 1, "403 Forbidden"),
        ("PUT", "507 Insufficient Storage", [], 60323, 1, "507"),
        ("PUT", "201 Created", [], 60307, 3, "404"),
        ("HEAD", "200 OK", [("Content-Length", "0")], 60307, 3, "0 bytes in place of 7"),
        ("HEAD", "200 OK", [("Digest", "md5=AA=="), ("Digest", "adler32=0a1b2c3d")], 60307, 3, "checksum"),
        ("HEAD", "200 OK", [("Digest", "adler32=0b510287")], 0, 1, "Stored"),
    ],
)
def test_an_error_that_lasts_fails_the_job_and_leaves_no_file(
    slot, disk, method, status, headers, code, tries, words
):
    def meddle(environ):
        second_file = environ["REQUEST_METHOD"] == method and "/.b_7." in environ["PATH_INFO"]
        return (status, headers) if second_file else None

    with webdav_server(disk, meddle=meddle) as url:
        outcome = slot(url).run()
    assert (outcome.report.exit_code, 1 + retries(outcome)) == (
        code,
        tries,
    ) and words in outcome.report.message
    assert stored_files(disk) == ({} if code else BOTH)


@pytest.mark.parametrize("mishap", ["503", "429", "hangs up", "is no HTTP", "never answers", "stops reading"])
def test_an_error_that_passes_costs_only_a_pause(slot, disk, mishap):
    pending, over = [mishap], threading.Event()

    def answer(request):
        if request.command != "PUT" or not pending:
            return request.redirect(storage)
        pending.clear()
        if mishap.isdigit():
            request.reply(int(mishap))
        elif mishap == "is no HTTP":
            request.wfile.write(b"220 GridFTP\r\n\r\n")
        elif mishap == "hangs up":
            request.reply(100)
        else:
            request.reply(100)
            request.rfile.read(30_000_000 if mishap == "never answers" else 1)
            over.wait(200)

    with webdav_server(disk) as storage, scripted_door(answer) as url:
        outcome = slot(url, script=LARGE, stall_s=2, retry_pause_s=0.01).run()
        over.set()
    assert outcome.status == 0 and "Trying again in 0.01 s: With no credentials: PUT" in outcome.log
    assert ("stood still for 2 s" in outcome.log) or mishap not in ("never answers", "stops reading")
    assert sorted(map(len, stored_files(disk).values())) == [0, 30_000_000]


def test_a_server_that_dislikes_being_asked_first_gets_the_file_at_once(slot, disk):
    def answer(request):
        return request.reply(417) if "Expect" in request.headers else request.redirect(storage)

    with webdav_server(disk) as storage, scripted_door(answer) as url:
        assert slot(url).run().status == 0 and stored_files(disk) == BOTH


def test_a_full_disk_is_known_by_the_servers_words(slot):
    with scripted_door(
        lambda request: request.reply(500, text="Unable to write; disk quota exceeded\n")
    ) as url:
        outcome = slot(url).run()
    assert (outcome.report.exit_code, retries(outcome)) == (60323, 0) and "quota" in outcome.report.message
    assert "may be left at T2_XX_Store" in outcome.log


@pytest.mark.parametrize(
    ("settings", "tries", "words"),
    [({"timeout_s": 0.3}, 1, "given up after 0.3 s"), ({"stall_s": 0.1}, 3, "stood still for 0.1 s")],
)
def test_a_silent_site_is_given_up(slot, settings, tries, words):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        outcome = slot(f"dav://127.0.0.1:{silent.getsockname()[1]}", **settings).run()
    assert (outcome.report.exit_code, 1 + retries(outcome)) == (
        60403,
        tries,
    ) and words in outcome.report.message


def test_a_job_pauses_between_tries_and_can_be_stopped_then(slot):
    puts = []

    def answer(request):
        puts.extend([request.path] * (request.command == "PUT"))
        request.reply(503)

    with scripted_door(answer) as url:
        job = slot(url, retry_pause_s=600)
        process = job.start()
        eventually(lambda: any(b"Trying again" in log.read_bytes() for log in job.folder.rglob("job_out*")))
        process.terminate()
        assert job.finish(process).report.exit_code == 50669 and len(puts) == 1


@pytest.mark.parametrize(
    ("script", "timeout_s", "code", "tries", "words"),
    [
        ('install -D "$0" "$1"; [ -z "${0##*.root}" ] || ! echo busy', 60, 60307, 3, "lines:\nbusy"),
        ("echo 'gfal-copy error: 13 (Permission denied)' >&2; exit 13", 60, 60322, 1, "code 13"),
        ("echo 'DESTINATION HTTP 507'; false", 60, 60323, 1, "HTTP 507"),
        ("sleep 600", 0.3, 60403, 1, "given up"),
    ],
)
def test_a_command_that_fails_fails_the_job(slot, disk, script, timeout_s, code, tries, words):
    outcome = slot(str(disk), timeout_s=timeout_s, **commands(script)).run()
    assert (outcome.report.exit_code, 1 + retries(outcome)) == (
        code,
        tries,
    ) and words in outcome.report.message
    assert not stored_files(disk)


def test_a_missing_command_is_not_tried_again(slot, disk):
    outcome = slot(str(disk), **commands() | {"command": ["no-such-copy", "{source}", "{destination}"]}).run()
    assert (outcome.report.exit_code, retries(outcome)) == (60307, 0)
    assert "no-such-copy cannot be run" in outcome.report.message


def test_a_command_is_tried_again_and_its_secrets_stay_out_of_the_log(slot, disk, tmp_path):
    (tmp_path / "signature").write_text("s3al")
    script = f"""echo "sent $BEARER_TOKEN to /store?sig=$(cat {tmp_path}/signature)"
        ! mkdir {tmp_path}/tried && install -D "$0" "$1"
    """
    outcome = slot(str(disk), **commands(script)).run(BEARER_TOKEN="0paque-t0ken")
    assert (outcome.status, retries(outcome)) == (0, 1) and stored_files(disk) == BOTH
    assert "sent <token> to /store?<hidden>" in outcome.log
    assert "0paque" not in all_words(outcome) and "s3al" not in all_words(outcome)
