"""The last good answer, with a clock that the test moves."""

from types import SimpleNamespace

import pytest

from worker.errors import Fail, Retry
from worker.store import last_good
from worker.store.last_good import MAX_QUESTIONS, Answer, LastGood


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000, time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(last_good, "time", clock)
    monkeypatch.setattr(last_good, "clock", SimpleNamespace(now=clock.time))
    return clock


def never():
    raise AssertionError("the service was asked")


def raising(error):
    def ask():
        raise error

    return ask


def test_an_answer_is_used_until_it_is_old_or_the_clock_goes_back(clock):
    heard = LastGood(pause_s=30)
    assert heard.get("q", lambda: "a", 60) == (Answer("a", 1000), None)
    clock.now = 1059
    assert heard.get("q", never, 60) == (Answer("a", 1000), None)
    assert heard.get("q", lambda: "b", 0) == (Answer("b", 1059), None)
    clock.now = 5
    assert heard.get("q", lambda: "c", 60) == (Answer("c", 5), None)


def test_after_a_failure_no_question_is_asked_for_a_while(clock):
    heard, away = LastGood(pause_s=30), Retry("away")
    old, _ = heard.get("q", lambda: "a", 0)
    assert heard.get("q", raising(away), 0) == (old, away)
    clock.now += 29
    assert [heard.get(question, never, 0) for question in ("q", "other")] == [(old, away), (None, away)]
    assert heard.get("q", never, 60) == (old, None)
    clock.now += 1
    assert heard.get("q", lambda: "b", 0) == (Answer("b", 1030), None)


def test_other_errors_are_raised_and_memory_is_bounded(clock):
    heard = LastGood(pause_s=30)
    with pytest.raises(Fail):
        heard.get("q", raising(Fail("no")), 0)
    for question in range(5 * MAX_QUESTIONS):
        heard.get(question, lambda: "a", 60)
        assert question in heard.answers and len(heard.answers) <= MAX_QUESTIONS
