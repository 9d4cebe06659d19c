"""`resubmit --force`, and sending files that the user has mended."""

import os
import tarfile
import time
from pathlib import Path
from unittest.mock import patch

import pytest


def script_of(desk, name):
    return Path(desk.store.request(name).sandbox_sources.files["job.sh"])


def sent(desk, name, sandbox, member):
    with desk.services.artifacts.of(name).open(sandbox) as packed, tarfile.open(fileobj=packed) as tar:
        return tar.extractfile(member).read().decode()


def test_a_finished_job_runs_again_only_with_force_and_its_id(desk):
    name = desk.play(desk.submit("a", jobs=3), 0, 0, 0)
    assert "--force" in desk("resubmit", name, "--jobids", 2, status=2).err
    assert "--jobids" in desk("resubmit", name, "--force", status=2).err
    assert desk.client.resubmit(name, [2], force=True) == ("2",)


def test_a_recovered_task_reruns_its_finished_jobs_and_no_others(desk):
    name = desk.play(desk.submit("a", jobs=2), 0, 3)
    recovery = desk.client.recover(name)
    assert recovery in desk("resubmit", name, "--force", "--jobids", 1, status=2).err
    desk.play(recovery, 0)
    assert recovery in desk("resubmit", name, "--force", "--jobids", "1,2", status=2).err
    assert desk.client.resubmit(name, [1], force=True) == ("1",)


@pytest.mark.parametrize("verb", ["resubmit", "recover"])
def test_a_changed_script_is_sent_or_named(desk, verb):
    def sandbox_after(*options, change=True):
        name = desk.play(desk.submit("a", jobs=2), 0, 3)
        script = script_of(desk, name)
        script.write_text("#!/bin/bash\nmended\n") if change else script.touch()
        said = desk(verb, name, *options)
        if verb == "recover":
            name = said.out.strip()
            sandbox = desk.store.request(name).sandbox
        else:
            sandbox = desk.store.get(name).resubmits[0].sandbox or desk.store.request(name).sandbox
        return "mended" in sent(desk, name, sandbox, "job.sh"), f"{script} changed" in said.err

    assert sandbox_after() == (False, True)
    assert sandbox_after("--send-files") == (True, False)
    assert sandbox_after(change=False) == (False, False)


def test_a_changed_file_in_an_input_folder_is_sent(desk):
    (desk.folder / "weights").mkdir()
    (desk.folder / "weights/w.txt").write_text("1")
    name = desk.play(desk.submit("a", JobType={"inputFiles": [str(desk.folder / "weights")]}), 3)
    (desk.folder / "weights/w.txt").write_text("2")
    desk.client.resubmit(name, send_files=True)
    assert sent(desk, name, desk.store.get(name).resubmits[0].sandbox, "weights/w.txt") == "2"


def test_files_that_are_gone_or_belong_to_another_user_are_not_sent(desk):
    name = desk.play(desk.submit("a"), 3)
    script_of(desk, name).write_text("the operator's own file")
    with patch.dict(os.environ, LOGNAME="operator"):
        assert "only by the owner" in desk("resubmit", name, "--send-files", status=2).err
    script_of(desk, name).unlink()
    assert "job.sh cannot go into the sandbox" in desk("resubmit", name, "--send-files", status=2).err
    assert desk.store.get(name).ended


def test_versions_are_numbered_in_the_order_in_which_they_were_sent(desk):
    first = desk.play(desk.submit("a", jobs=2), 0, 3)
    script_of(desk, first).write_text("second")
    desk.play(desk.client.recover(first, send_files=True), 0)
    # As after `resubmit --force --send-files` of the first task's job.
    desk.store.update(
        first, lambda record: record.with_round(0, sandbox="3" * 64, spooled_at=time.time() + 9)
    )
    assert [output.version for output in desk.client.outputs(first).outputs] == [3, 2]
