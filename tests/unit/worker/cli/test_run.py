"""What `run` does for a task beside running it."""

import hashlib
import json

import pytest

from tests.support.cmsenv import write_files
from tests.support.task_files import write_config
from worker.client.fetch import move_earlier_run_aside, note_run
from worker.client.submit import check
from worker.planning import scratch_artifacts
from worker.reading import convert
from worker.settings import Settings
from worker.stack.path_warnings import warnings_about_paths


def checked(path, **settings):
    with scratch_artifacts() as (artifacts, folder):
        return check(path, convert(settings, Settings), artifacts, folder, to_run=True)[""]


@pytest.mark.parametrize("noted_by", ["this release", "0.1"])
def test_the_files_of_an_earlier_run_make_way_and_the_users_own_stay(tmp_path, noted_by):
    out, home = tmp_path / "out", tmp_path / "home"
    write_files(out, {"h_1.root": "old", "logs/job_out.1.0.txt": "", "notes.txt": "mine"})
    assert move_earlier_run_aside(out, home) is None
    written = ["h_1.root", "logs/job_out.1.0.txt", "gone"]
    if noted_by == "0.1":
        notes = json.dumps({"format": 1, "body": {"task": "1:a", "files": written}})
        write_files(home / "runs", {hashlib.sha256(bytes(out.resolve())).hexdigest(): notes})
    else:
        note_run(out, home, "1:a", [out / name for name in written])
    aside = move_earlier_run_aside(out, home)
    files = {str(path.relative_to(out)) for path in out.rglob("*.*") if path.is_file()}
    assert files == {"notes.txt", ".earlier/1_a/h_1.root", ".earlier/1_a/logs/job_out.1.0.txt"}
    assert (aside / "h_1.root").read_text() == "old" and move_earlier_run_aside(out, home) is None


def test_the_grids_sites_are_passed_over_and_paths_do_not_climb(tmp_path):
    write_files(tmp_path, {"data/a.root": ""})
    lines = """
config.Site.whitelist = ["T2_CH_CERN", "T3_*"]
config.Debug.extraJDL = ['+DESIRED_Sites="T2_DE_DESY,T2_IT_Pisa"', "+A=1"]
config.Data.userInputFiles = ["../data/a.root"]
"""
    request = checked(write_config(tmp_path / "task", lines)).request
    assert (request.sites.whitelist, request.extra_jdl) == (("T3_*",), ("+A=1",))
    assert "T2_CH_CERN, T2_DE_DESY, T2_IT_Pisa have no effect" in request.warnings[-1]
    assert request.data.user_files == (str(tmp_path / "data/a.root"),)


def test_a_release_is_shown_or_its_absence_is_named(tmp_path):
    config = write_config(tmp_path, "config.JobType.cmsswRelease = 'CMSSW_14_0_7'")
    stageout = {"cms_setup": [str(tmp_path / "cms/cmsset_default.sh")]}
    [warning] = warnings_about_paths(
        checked(config, stageout=stageout).paths, Settings(home=str(tmp_path / "home"))
    )
    assert "stageout.cms_setup" in warning
    write_files(tmp_path, {"cms/cmsset_default.sh": ""})
    assert checked(config, stageout=stageout).paths.found == (tmp_path / "cms",)
