"""How much is fetched from a schedd at once, and for which tasks. The fetch itself is in the pool's tests."""

import pytest

from actions.following.collect import RUNS_PER_SCHEDD, CollectResults
from worker.api import MB, Attempt, replace
from worker.condor.gateway import ScheddError
from worker.contracts.storage import Write
from worker.model.history import with_jobs
from worker.store import keys


def uncollected(desk, request, schedd="one", jobs=1, megabytes=0):
    name = desk.play(desk.submit(request, jobs=jobs), *[0] * jobs)
    awaited = Attempt(retry=0, exit_code=0, awaited={"result": megabytes * MB, "report": 0})
    nodes = {i: replace(node, attempts=(awaited,)) for i, node in desk.store.nodes(name, [0])[0].items()}
    desk.store.update(
        name,
        lambda record: Write(with_jobs(record.with_round(0, schedd=schedd), 0, nodes, nodes), {0: nodes}),
    )
    return name


def test_the_tasks_of_one_schedd_do_not_hide_those_of_another(desk):
    crowd = [uncollected(desk, f"a{number}") for number in range(RUNS_PER_SCHEDD + 2)]
    other = uncollected(desk, "z", schedd="two")
    # Format 2 had a second queue.
    desk.services.redis.zrem(keys.TO_COLLECT, other)
    desk.services.redis.zadd(keys.TO_COLLECT_SLOWLY, {other: 1})
    assert CollectResults().subjects(desk.services) == [*crowd[:RUNS_PER_SCHEDD], other]


@pytest.mark.parametrize(("timed_out", "batches"), [(False, [8] * 10 + [4]), (True, [8, 2] + [1] * 8 + [8])])
def test_only_a_timeout_makes_a_batch_smaller_and_a_success_ends_that(desk, monkeypatch, timed_out, batches):
    name, asked = uncollected(desk, "a", jobs=12, megabytes=30), []

    def fetch(_schedd, _dag, names, _folder, deadline_s):
        asked.append(len(names) // 2)
        assert deadline_s < desk.services.settings.engine.recurring_time_limit_s
        if len(asked) < 10:
            raise ScheddError("one", "fetch", "no answer", timed_out=timed_out)

    monkeypatch.setattr(desk.services.condor, "fetch", fetch)
    monkeypatch.setattr(desk.services.condor, "query", lambda *_: [{"ClusterId": 1}])
    for _ in batches:
        CollectResults().run(desk.services, name)
    assert asked == batches
