"""The sentences that tell a user how far a recall has got."""

import time

from plugins.data.input_rules import Rule
from plugins.data.tape.claims import Claim
from plugins.data.tape.policy import DELETED_S
from plugins.data.web_errors import one_line
from worker.api import DAY, clock

_ADVISE_AFTER_S = 7 * DAY


def utc_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))


def describe_rule(rule: Rule) -> str:
    if rule.state == "WAITING_APPROVAL":
        words = f"Rucio rule {rule.id} waits for approval by Rucio's operators."
    elif not _files(rule) and rule.state in ("INJECT", "OK", "STUCK") and not rule.error:
        words = f"Rucio has not started on rule {rule.id}."
    else:
        counts = f"{rule.locks_ok_cnt} of {_files(rule)} file(s) on disk ({_percent(rule)}%)"
        words = f"Rucio rule {rule.id} has {counts}.{_trouble(rule)}"
    if rule.seconds_left < DELETED_S:
        words += f" The rule has been deleted or cut short, and ends on {utc_time(rule.ends)}."
    return words


def partial_dataset_advice(rule: Rule, claim: Claim, dataset: str) -> str:
    """Suggest partialDataset if nearly all files have arrived after a week. The rest is seldom worth it."""
    nearly_all = _percent(rule) >= (90 if dataset.endswith("SIM") else 99)
    if rule.state == "OK" or not nearly_all or clock.now() - claim.since < _ADVISE_AFTER_S:
        return ""
    return " If that is enough, submit a task with Data.partialDataset = true, and kill this one."


def why_rule_is_gone(claim: Claim) -> str:
    if claim.rule_ends and claim.rule_ends <= clock.now():
        return f"Rucio rule {claim.rule} expired on {utc_time(claim.rule_ends)}."
    return f"Rucio rule {claim.rule} is gone: somebody deleted it, or denied its approval."


def _trouble(rule: Rule) -> str:
    reason = one_line(rule.error or "")
    because = f" ({reason})" if reason else ""
    if rule.state == "STUCK" and (rule.locks_stuck_cnt or reason):
        return f" It is stuck on {rule.locks_stuck_cnt} file(s){because}, which Rucio tries again by itself."
    if rule.state == "SUSPENDED":
        return f" It is suspended{because}: ask Rucio's operators to resume it."
    if rule.state == "OK":
        return " Some blocks still have no complete copy on disk."
    return ""


def _files(rule: Rule) -> int:
    return rule.locks_ok_cnt + rule.locks_replicating_cnt + rule.locks_stuck_cnt


def _percent(rule: Rule) -> int:
    return 100 * rule.locks_ok_cnt // max(_files(rule), 1)
