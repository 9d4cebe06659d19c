"""How many helper processes there are, and calls that one caller makes to several schedds at once."""

import threading
from contextlib import ExitStack
from importlib import import_module

import pytest

from worker.condor import processes
from worker.condor.processes import SIDE_BY_SIDE, Helpers


def test_calls_are_made_side_by_side_but_never_more_than_the_limit():
    together, threads = threading.Barrier(SIDE_BY_SIDE, timeout=60), set()
    names = [f"schedd{number}" for number in range(3 * SIDE_BY_SIDE)]

    def call(name):
        threads.add(threading.current_thread())
        if name in names[:SIDE_BY_SIDE]:
            together.wait()
        return name.upper()

    assert Helpers(None).side_by_side(call, names) == [name.upper() for name in names]
    assert len(threads) == SIDE_BY_SIDE
    assert Helpers(None).side_by_side(call, []) == []


def test_no_call_outlives_one_that_raises():
    raised, ended = threading.Event(), []

    def call(name):
        if name == "first":
            raised.set()
            raise KeyError(name)
        raised.wait()
        ended.append(name)

    with pytest.raises(KeyError):
        Helpers(None).side_by_side(call, ["first", "second"])
    assert ended == ["second"]


def test_the_helpers_of_a_peak_end_once_it_has_passed(monkeypatch):
    helpers = Helpers(None)
    with ExitStack() as peak:
        lent = [peak.enter_context(helpers.borrowed()) for _ in range(3)]
    with helpers.borrowed():
        assert [helper.alive for helper in lent] == [True] * 3
    monkeypatch.setattr(processes, "IDLE_S", 0)
    with helpers.borrowed() as kept:
        assert [helper for helper in lent if helper.alive] == [kept]
    helpers.stop()
    assert not kept.alive


def test_the_import_of_a_function_does_not_count_against_the_deadline_of_its_call(tmp_path, monkeypatch):
    slow_in_a_helper = "time.sleep(4 * (sys.argv[0].endswith('condor/helper.py')))"
    (tmp_path / "slow.py").write_text(
        f"import sys, time\n{slow_in_a_helper}\ndef answer(collector): return 42\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    helpers = Helpers("ONLY_ENV")
    with helpers.borrowed() as helper:
        assert helper.call("with_collector", ("127.0.0.1:1", import_module("slow").answer, ()), 3) == 42
    helpers.stop()
