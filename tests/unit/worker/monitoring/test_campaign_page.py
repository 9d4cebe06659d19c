"""What a campaign's page shows and does, on a real Redis with no worker."""

import re

from tests.support.campaigns import end, play, start, write_campaign
from worker import clock
from worker.api import JobState, Status
from worker.engine import steps
from worker.model.request import ResubmitRequest
from worker.monitoring.pages import controls
from worker.monitoring.pages.campaign import SampleFilter, campaign_details
from worker.monitoring.pages.listing import Search, listing
from worker.store import keys

NAME = "alice/skim"


def submitted(desk, samples, **options):
    name = desk.client.submit(write_campaign(desk.folder / "analysis", samples, **options))
    return {label: sample.task for label, sample in desk.client.status(name).samples.items()}


def shown(desk, page=1, **chosen):
    return campaign_details(desk.services, NAME, SampleFilter(**chosen), page)


def test_the_buttons_act_on_recoveries_and_merges_and_sign_each_once(desk):
    def signed(task):
        texts = (event.text for event in desk.store.require(task).events)
        return re.findall(r"The operator ann asked for a (\w+)", " ".join(texts))

    merge = {"command": ["sort", "-o", "{output}", "{inputs}"]}
    tasks = submitted(desk, ["merge_failed", "new", "recovered"], Merge=merge)
    end(desk, tasks["merge_failed"], 0, 0)
    play(desk, merge := f"{tasks['merge_failed']}_merge", 1)
    end(desk, tasks["recovered"], 0, 1)
    end(desk, recovery := desk.client.recover(tasks["recovered"]), 1)
    assert shown(desk).campaign == desk.client.status(NAME)
    assert controls.offered_for(shown(desk).samples) == {"kill", "resubmit"}

    said = controls.for_campaign(desk.services, NAME, "ann", ResubmitRequest(memory_mb=300))
    assert said[0] == "Resubmitted 2 samples."
    for task in (merge, recovery):
        assert [(wish.job_ids, wish.memory_mb) for wish in desk.store.require(task).resubmits] == [
            (("1",), 300)
        ]
    for _ in range(2):
        controls.for_campaign(desk.services, NAME, "ann", None)
    assert {task: signed(task) for task in desk.store.names() if signed(task)} == {
        **{task: ["resubmission", "kill"] for task in (merge, recovery)},
        **{task: ["kill"] for task in (tasks["new"], f"{tasks['new']}_merge", f"{tasks['recovered']}_merge")},
    }
    assert controls.offered_for(shown(desk).samples) == set()


def test_a_tasks_own_buttons_reach_its_recovery_and_its_merge(desk):
    tasks = submitted(desk, ["a", "b"], Merge={"command": ["sort", "-o", "{output}", "{inputs}"]})
    for task in tasks.values():
        end(desk, task, 0, 1)
    recovery = desk.client.recover(tasks["a"])
    for task in tasks.values():
        controls.kill(desk.services, task, "ann")
    for task in (recovery, *(f"{task}_merge" for task in tasks.values())):
        assert desk.store.require(task).kill and "ann killed" in desk.store.require(task).warnings[-1]
    for task in (tasks["b"], merge := f"{tasks['b']}_merge"):
        desk.store.update(task, lambda record: steps.end(record, Status.KILLED))
    controls.resubmit(desk.services, tasks["b"], "ann", ResubmitRequest())
    assert not desk.store.require(merge).ended and not desk.store.require(merge).warnings


def test_totals_and_causes_cover_all_pages_and_a_large_campaign_hides_no_other(desk):
    submitted(desk, ["a"], name="older")
    tasks = submitted(desk, [f"s{n:02}" for n in range(52)], files=30)
    start(desk, tasks["s00"], [8021] * 30, for_s=60)
    start(desk, tasks["s50"], [3] * 2 + [JobState.RUNNING] * 28, for_s=60)
    start(desk, tasks["s51"], [8021] * 4 + [JobState.FINISHED] * 26, for_s=60)

    view = shown(desk)
    assert view.counts == {"failed": 36, "running": 28, "finished": 26}
    assert (len(view.rows.items), [label for label, _ in shown(desk, 2).rows.items]) == (50, ["s50", "s51"])
    causes = [(cause.text, cause.samples, cause.jobs, cause.is_estimate) for cause in view.causes]
    assert causes == [
        ("exit code 8021: it broke", ["s00", "s51"], 34, True),
        ("exit code 3: it broke", ["s50"], 2, False),
    ]
    assert [label for label, _ in shown(desk, cause=view.causes[0].key).rows.items] == ["s00", "s51"]
    assert shown(desk, status="NEW").rows.total == 49
    assert listing(desk.services, Search(), 1).campaigns == [("alice", "skim"), ("alice", "older")]

    desk.services.redis.set(keys.jobs(tasks["s00"], 0), "damaged")
    assert [cause.samples for cause in shown(desk).causes] == [["s51"], ["s50"]]


def test_progress_follows_the_ends_of_jobs_whatever_times_they_report(desk, monkeypatch):
    (task,) = submitted(desk, ["a"], files=4).values()
    began = desk.store.require(task).created
    end(desk, task, {"ended": 1}, {"ended": began + 25}, {"ended": 1e300}, 1)
    monkeypatch.setattr(clock, "now", lambda: began + 100)
    assert shown(desk).progress.path == "M0,100H0V75.0H25V50.0H100V25.0H100V25.0"
