"""A job with two outputs for a storage site."""

from functools import partial

import pytest

from tests.support.wrapper import Slot, request_for
from worker.model.jobs import JobSpec
from worker.model.request import OutputRequest

SITE = "T2_XX_Store"
FOLDER = "/store/user/alice/CRAB_UserFiles/crab_skim/261214_091502"
SCRIPT = "echo first > a.root; echo second > b; echo said"
BOTH = {f"{FOLDER}/0000/a_7.root": b"first\n", f"{FOLDER}/0000/b_7": b"second\n"}


def storing_slot(folder, url, job_id="7", script=SCRIPT, output=None, **settings):
    """Further keywords are settings of [stageout]."""
    output = OutputRequest(destination=SITE, **output or {})
    request = request_for(script="go.sh", output_files=("a.root", "b"), output=output)
    settings = {"stageout": {"endpoints": {SITE: url}, "retry_pause_s": 0, **settings}}
    job = JobSpec(id=job_id, keep_outputs=not job_id.startswith("0-"))
    return Slot(folder / f"slot {len(list(folder.iterdir()))}", request, {"go.sh": script}, job, settings)


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def slot(tmp_path):
    return partial(storing_slot, tmp_path)


def commands(copy='install -D "$0" "$1"'):
    """Settings for a site that is a folder."""
    return {
        "command": ["sh", "-c", copy, "{source}", "{destination}"],
        "rename_command": ["mv", "{source}", "{destination}"],
        "remove_command": ["rm", "{destination}"],
    }


def retries(outcome):
    return outcome.log.count("== Trying again in ")


def all_words(outcome):
    return outcome.log + outcome.report.message
