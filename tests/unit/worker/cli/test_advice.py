"""What `status` tells a user to do, and whether that works."""

from pathlib import Path

from worker.api import ResubmitRequest, Status, replace
from worker.cli.task_text import AdviceContext, next_commands
from worker.engine import steps

MEMORY, TIME = 50660, 50664


def test_advice_works_when_it_is_typed(desk):
    busy = {"exit_code": TIME, "wall_s": 6000, "cpu_user_s": 5000}
    short = desk.play(
        desk.submit("a", jobs=3, JobType={"maxJobRuntimeMin": 100}),
        0,
        {"exit_code": MEMORY, "memory_mb": 390},
        busy,
    )
    hung = desk.play(desk.submit("b"), busy | {"cpu_user_s": 3})
    at_the_limit = desk.play(desk.submit("c", JobType={"maxJobRuntimeMin": 2750}), busy)
    expired = desk.play(desk.submit("d", jobs=2), 3, 0, expires=1)
    never_sent = desk.submit("e")
    desk.store.update(never_sent, lambda record: steps.end(record, Status.SUBMITFAILED))

    typed = []
    for name in (short, hung, at_the_limit, expired, never_sent):
        advice = [words for words in desk("status", name).advice if words != ["up"]]
        typed.append([words[0] for words in advice])
        for words in advice:
            desk(*words)
    again = ["getlog", "resubmit"]
    assert typed == [[*again, "getoutput"], again, again, ["getlog", "recover", "getoutput"], again]
    wishes = [desk.store.get(name).resubmits for name in (short, hung, at_the_limit)]
    raised = ResubmitRequest(job_ids=("2", "3"), memory_mb=600, runtime_min=150)
    assert wishes == [(raised,), *[(ResubmitRequest(job_ids=("1",)),)] * 2]
    assert (desk.folder / "results/a/out_1.txt").exists() and desk.store.get(never_sent).status == "NEW"
    assert "resubmit" not in [words[0] for name in (short, expired) for words in desk("status", name).advice]


def test_status_says_what_the_jobs_used_and_what_to_ask_for(desk):
    def used(memory_mb, minutes):
        return {"memory_mb": memory_mb, "wall_s": minutes * 60, "cpu_user_s": minutes * 90}

    asking = {"maxMemoryMB": 8000, "numCores": 4}
    name = desk.play(desk.submit("a", jobs=3, JobType=asking), used(700, 20), used(1000, 60), used(800, 30))
    advised = desk("status", name, "--json").json["usage"]["advised"]
    assert advised == {"maxMemoryMB": 1300, "maxJobRuntimeMin": 100, "numCores": 2}
    shown = desk("status", name).out
    for text in ("800 MB as a rule, 1000 MB at most", "30 min as a rule, 60 min at most", "150% of one core"):
        assert text in shown
    assert "ask for 1300 MB (maxMemoryMB), 100 min (maxJobRuntimeMin), 2 core(s) (numCores)" in shown
    desk("submit", desk.file("b"), *(f"JobType.{key}={value}" for key, value in advised.items()))

    # The jobs that finished are no guide to one that ran out of memory.
    partly = desk.play(desk.submit("c", jobs=2), used(100, 20), MEMORY)
    assert desk.client.status(partly).usage.advised == {"maxJobRuntimeMin": 40}
    assert desk.client.status(desk.play(desk.submit("d"), 3)).usage is None


def test_no_resubmit_is_advised_for_a_task_that_is_being_stopped(desk):
    name = desk.play(desk.submit("a"), 3)
    desk.store.update(name, lambda record: replace(record, status=Status.SUBMITTED))
    desk("kill", name)
    assert [words[0] for words in desk("status", name).advice] == ["getlog", "status"]


def test_the_advice_of_run_needs_no_redis_since_its_stack_has_stopped(desk, monkeypatch):
    view = desk.client.status(desk.play(desk.submit("how_to_recover"), 0))
    monkeypatch.setattr(type(desk.store), "names", None)
    advice = next_commands(view, AdviceContext(stack_is_stopped=True, out=Path("out")))
    assert list(advice) == [f"getoutput {view.record.name} --out out"]


def test_status_has_a_cause_for_each_error_under_one_exit_code(desk):
    errors = [
        "KeyError: 'pt' in /store/a.root",
        "OSError: the disk is full",
        "KeyError: 'pt' in /store/b.root",
    ]
    endings = ({"exit_code": 1, "message": f"It ended.\nIts last lines:\n{error}"} for error in errors)
    said = desk("status", desk.play(desk.submit("a", jobs=3), *endings)).out
    assert "2 job(s) (1, 3), exit code 1" in said and "1 job(s) (2), exit code 1" in said
    assert errors[0] in said and errors[1] in said


def test_status_advises_short_jobs_to_share_slots_and_plan_shows_them(desk):
    def advised(name, seconds, **job_type):
        task = desk.play(desk.submit(name, jobs=40, JobType=job_type), *[{"wall_s": seconds}] * 40)
        return task, desk("status", task, "--json").json["usage"]["advised"].get("jobsPerSlot")

    short, per_slot = advised("a", 20)
    assert per_slot == 4 and "4 jobs to a slot (jobsPerSlot)" in desk("status", short).out
    assert advised("b", 600)[1] is advised("c", 20, jobsPerSlot=3)[1] is None
    desk.store.update(short, lambda record: replace(record, origin="crabserver"))
    assert "jobsPerSlot" not in desk("status", short).out
    file = desk.file("d", jobs=9, JobType={"jobsPerSlot": 4})
    assert "9 job(s) in 3 slot(s), up to 4 in each" in desk("plan", file).out
    assert desk("plan", file, "--json").json["slots"] == 3
