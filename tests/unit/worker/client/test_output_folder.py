"""A folder as storageSite: the real wrapper writes to it, and the commands claim it and read it."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import pytest

from tests.support.desk import Desk
from tests.support.small_disk import small_disk
from tests.support.waiting import eventually
from tests.support.wrapper import Slot
from worker.engine.admission import admitted
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.jobs import JobSpec
from worker.reading import convert
from worker.results.output_folder import claim, with_new_claim
from worker.settings import Settings

pytestmark = pytest.mark.slow

WRITES = "mkdir plots; echo {0} > out.root; echo {0} > plots/a.png"
NEW = WRITES.format("new")


class Bench:
    def __init__(self, desk):
        self.desk, self.base, self._numbers = desk, desk.folder / "my outputs", itertools.count()
        self.own = self.base / "skim"

    def file(self, jobs=1, site=None):
        sections = {"JobType": {"outputFiles": ["out.root", "plots/a.png"]}}
        return self.desk.file("skim", jobs, Site={"storageSite": str(site or self.base)}, **sections)

    def submit(self, jobs=1, site=None):
        return self.desk.client.submit(self.file(jobs, site))

    def slot(self, name, job_id="1", script=NEW, settings=None):
        folder = self.desk.folder / f"slot{next(self._numbers)}"
        return Slot(folder, self.desk.store.request(name), {"job.sh": script}, JobSpec(id=job_id), settings)

    def stored(self, name, job_id):
        """Run a job, and return its ending for `Desk.play`."""
        outcome = self.slot(name, job_id).run()
        assert outcome.status == 0, outcome.log
        return {"outputs": msgspec.to_builtins(outcome.files.outputs), "files": {}}

    def files(self, folder=None):
        paths = ((path.relative_to(folder or self.own), path) for path in (folder or self.own).rglob("*"))
        return {str(n): p.read_text().strip() for n, p in paths if p.is_file() and n.parts[0] != ".crab_task"}

    def hidden(self):
        return [path for path in self.own.glob(".crab_task/*/*/**/*") if path.is_file()]


def both(ending, text="new"):
    return {f"out_{ending}.root": text, f"plots/a_{ending}.png": text}


@pytest.fixture
def bench(tmp_path, redis_url, monkeypatch):
    return Bench(Desk(tmp_path, redis_url, monkeypatch))


def test_the_commands_know_the_outputs_and_notice_each_change(bench):
    desk, name = bench.desk, bench.submit(2)
    desk.play(name, bench.stored(name, "1"), bench.stored(name, "2"))
    assert bench.files() == both(1) | both(2) and not bench.hidden()
    listed = desk("outputs", name, "--verify", "--json").json["outputs"]
    assert {one["location"] for one in listed} == {str(bench.own / file) for file in bench.files()}
    for out in ("copy", "copy", bench.own):
        assert len(desk("getoutput", name, "--out", out, "--json").json["files"]) == 4
    assert bench.files(desk.folder / "copy") == bench.files() == both(1) | both(2)

    (bench.own / "out_2.root").write_text("NEW\n")
    assert "is not the file that the job wrote" in desk("getoutput", name, "--out", "other", status=1).err
    assert "out_2.root" not in bench.files(desk.folder / "other")
    assert "Job 2 of" in desk("outputs", name, "--verify", status=1).err
    desk("getoutput", name, "--out", "copy")
    assert bench.files(desk.folder / "copy") == both(1)


def test_a_report_or_a_symlink_cannot_lead_a_command_out_of_the_folder(bench):
    desk, name = bench.desk, bench.submit(2)
    first, second = bench.stored(name, "1"), bench.stored(name, "2")
    (bench.base / "private").write_text("new\n")
    first["outputs"][0]["lfn"] = f"{bench.own}/../private"
    (bench.own / "out_2.root").unlink()
    (bench.own / "out_2.root").symlink_to(bench.base / "private")
    said = desk("getoutput", desk.play(name, first, second), "--out", "copy", status=1).err
    assert "outside the task's folder" in said and "symlink" in said
    assert sorted(bench.files(desk.folder / "copy")) == ["plots/a_1.png", "plots/a_2.png"]


def test_a_second_task_is_refused_while_the_folder_is_anothers(bench):
    desk, name = bench.desk, bench.submit()
    assert f"belongs to {name}" in desk("submit", bench.file(), status=2).err
    desk.play(name, bench.stored(name, "1"))
    desk.services.redis.flushall()  # as after a purge, or in another home
    assert f"belongs to {name}" in desk("submit", bench.file(), status=2).err
    shutil.rmtree(bench.own / ".crab_task")
    assert "already holds out_1.root" in desk("submit", bench.file(), status=2).err
    assert bench.files() == both(1) and not desk.store.names()


def test_of_tasks_at_one_moment_one_gets_the_folder(bench):
    request = bench.desk.store.request(bench.submit())
    shutil.rmtree(bench.base)

    def gets_it(_):
        try:
            claim(bench.desk.services, with_new_claim(request))
        except Refuse:
            return False
        return True

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(gets_it, range(8))) == 1


def test_an_ended_task_without_outputs_loses_the_folder_for_good(bench):
    first = bench.desk.play(bench.submit(), 1)
    bench.stored(second := bench.submit(), "1")
    assert bench.slot(first, script=WRITES.format("old")).run().report.exit_code == 60307
    assert f"belongs to {second}" in bench.desk("resubmit", first, status=2).err
    assert bench.files() == both(1)


def test_a_node_that_has_only_a_folder_of_that_name_writes_nothing(bench):
    name = bench.submit()
    bench.base.rename(bench.base.with_name("not mounted"))
    bench.own.mkdir(parents=True)
    outcome = bench.slot(name).run()
    assert f"does not see the task's folder {bench.own}" in outcome.report.message
    assert outcome.status and "Running" not in outcome.log and not list(bench.own.iterdir())


def test_a_resubmit_makes_a_deleted_folder_again(bench):
    name = bench.submit()
    bench.desk.play(name, bench.stored(name, "1"))
    shutil.rmtree(bench.own)
    assert "was moved or deleted" in bench.desk("outputs", name, status=1).err
    assert not bench.desk.client.outputs(name).complete
    assert "was moved or deleted" in bench.desk("getoutput", name, "--dump", status=1).err
    bench.desk("outputs", name, "--verify", status=1)
    bench.desk("resubmit", name)
    bench.stored(name, "1")


@pytest.mark.parametrize("meanwhile", ["a rerun", "another task", "a recovery"])
def test_an_attempt_that_is_given_up_and_still_runs_changes_nothing(bench, tmp_path, meanwhile):
    name = bench.submit()
    waits = f"touch {tmp_path}/begun; until [ -e {tmp_path}/go ]; do sleep 0.05; done; {WRITES.format('old')}"
    process = (slot := bench.slot(name, script=waits)).start()
    try:
        eventually((tmp_path / "begun").exists)
        if meanwhile == "another task":
            shutil.rmtree(bench.own)
            name = bench.submit()
        elif meanwhile == "a recovery":
            name = bench.desk.client.recover(bench.desk.play(name, 1))
        bench.stored(name, "1")
        before = bench.files()
    finally:
        (tmp_path / "go").touch()
    assert "may no longer write" in slot.finish(process).report.message
    assert bench.files() == before and len(before) == 2


def test_a_rerun_replaces_its_own_files_unless_the_disk_is_full(bench, tmp_path):
    with small_disk(tmp_path / "disk", 1) as bench.base:
        bench.own, name = bench.base / "skim", bench.submit()
        run = partial(bench.slot, name)
        assert run(script=WRITES.format("old")).run().status == run().run().status == 0
        outcome = run(script=f"{WRITES.format('large')}; head -c 2000000 /dev/zero > plots/a.png").run()
        assert outcome.report.exit_code == 60323 and "No space left" in outcome.report.message
        assert bench.files() == both(1) and not bench.hidden()


def test_a_recovery_adds_its_files_and_none_is_there_twice(bench):
    desk, name = bench.desk, bench.submit(2)
    bench.stored(name, "2")  # and was removed before it could report
    desk.play(name, bench.stored(name, "1"), 50669)
    assert "also holds out_2.root" in desk("outputs", name, status=1).err
    recovery = desk.client.recover(name)
    desk.play(recovery, bench.stored(recovery, "2"))
    assert bench.files() == both(1) | {"out_2_recover1.root": "new", "plots_recover1/a_2.png": "new"}
    desk("outputs", name, "--verify")
    desk("getoutput", name, "--out", "copy")
    assert bench.files(desk.folder / "copy") == bench.files()


def test_a_shared_service_takes_only_folders_that_its_operator_names(bench):
    request = bench.desk.store.request(name := bench.submit(site=bench.base / "alice"))
    shared = {"collector": "collector.invalid", "stageout": {"folders": [f"{bench.base}/{{user}}"]}}
    assert admitted(request, convert(shared, Settings))
    bob = replace(request, user=replace(request.user, name="bob"))
    folder = replace(request.output.folder, path=f"{bench.base}/alice/../bob/skim")
    dotted = replace(request, output=replace(request.output, folder=folder))
    for one, settings in ((request, {"collector": "collector.invalid"}), (bob, shared), (dotted, shared)):
        with pytest.raises(Refuse, match="this shared service stores outputs"):
            admitted(one, convert(settings, Settings))
    (bench.base / "alice/skim").rename(bench.base / "bob")
    (bench.base / "alice/skim").symlink_to(bench.base / "bob")
    assert bench.slot(name, settings=shared).run().report.exit_code == 60322


@pytest.mark.parametrize(("site", "words"), [("/dev/null/x", "cannot be made"), ("/a\nb", "printable")])
def test_a_folder_that_cannot_be_used_is_refused(bench, site, words):
    said = bench.desk("submit", bench.file(site=site), status=2).err
    assert "Site.storageSite" in said and words in said
