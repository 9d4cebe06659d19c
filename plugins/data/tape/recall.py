"""Takes a task through a recall, and tells its user how far that has got."""

import math
import time
from collections.abc import Callable

from plugins.data.rucio_client import Did
from plugins.data.rules import InputRules, Rule, RuleKey, rules_as, task_container
from plugins.data.tape.claims import Claim, Claims, ClaimsLocked, release
from plugins.data.tape.policy import (
    ACTIVITY,
    DELETED_S,
    OnTape,
    RecallRequest,
    check_user,
    destinations,
    size_text,
)
from plugins.data.web import ErrorReply, one_line
from plugins.settings import DataSettings
from worker.api import DAY, Context, Fail, Found, Retry, Status, Wait, clock, replace

_SPARE_DAYS = 7
"""A rule lasts this much longer than a task waits for it."""
_MAX_RULES = 3
"""A rule that vanishes is made again, but not for ever: an operator may have denied or deleted it."""
_BUSY_S = 5
_UNDER_WAY = ("WAITING_APPROVAL", "INJECT", "REPLICATING")
_NO_ROOM = ("InsufficientTargetRSEs", "InsufficientAccountLimit", "FullStorage", "InvalidRuleWeight")

_ADVISE_AFTER_S = 7 * DAY


def with_recall(context: Context, discover: Callable[[], Found]) -> Found:
    """Return the result of `discover` once the input is on disk, and raise Wait until then."""
    if not context.services.offline:
        return _Recall(context).provide(discover)
    try:
        return discover()
    except OnTape as on_tape:
        needed, found = on_tape.needed, on_tape.found
        warning = f"{needed.situation}. The task would first wait for a recall of {size_text(needed.size)}."
        return Found(found.dataset, [*found.warnings, warning], found.unusable)


class _Recall:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.task = context.request.name
        self.data = context.settings.of(DataSettings)
        self.settings = self.data.recall
        self.claims = Claims(context.services, context.request.user.name)

    def provide(self, discover: Callable[[], Found]) -> Found:
        claim = self.claims.get(self.task)
        # Ignore a claim whose data has arrived, or that was made before the task was restarted.
        if claim and (claim.arrived or claim.since < (self.context.record.requeued or 0)):
            claim = None
        if claim:
            self._await(claim)
        try:
            found = discover()
        except OnTape as on_tape:
            raise self._request_rule(self._claim(on_tape.needed, claim), on_tape.needed) from None
        except (Retry, Fail) as error:
            if claim is None:
                raise
            raise self._wait_despite(claim, error) from None
        self._end_wait()
        return found

    def _claim(self, needed: RecallRequest, earlier: Claim | None) -> Claim:
        """Store the task's claim.

        An `earlier` claim means that the input has grown or has left the disk again. Its rule is used again.
        """
        context = self.context
        if earlier:
            if self._seconds_left(earlier) <= 0:
                raise self._too_long(earlier, f"{needed.situation}.")
            return self.claims.save(replace(earlier, rule=None, wish=context.artifacts.save(needed)))
        with rules_as(self.settings.account, context.settings) as rules:
            nodes = destinations(rules, needed, context)
        whole = Did(self.data.rucio_scope, needed.dataset)
        did = whole if needed.whole else task_container(self.settings.account, self.task)
        key = RuleKey(did, context.request.user.name, nodes)
        claim = Claim(task=self.task, key=key, wish=context.artifacts.save(needed), since=clock.now())
        return self.claims.save(claim)

    def _request_rule(self, claim: Claim, needed: RecallRequest) -> Wait:
        """Create the claim's rule, or share an existing one."""
        try:
            with (
                self.claims.locked(),
                rules_as(self.settings.account, self.context.settings) as rules,
            ):
                # This empty update raises if the task was killed. A later kill waits for our lock, and then
                # finds the claim and withdraws the rule.
                self.context.task.update(lambda record: record)
                self.claims.save(claim)
                check_user(rules, needed, claim.key, self.settings)
                rule = self._rule_for(rules, claim.key, needed)
                claim = self._note_rule(claim, rule)
        except ClaimsLocked:
            return Wait(f"{needed.situation}. The recall will be requested shortly.", seconds=_BUSY_S)
        except ErrorReply as error:
            if error.kind not in _NO_ROOM:
                raise
            lack = f"Rucio has no room for them at {claim.key.nodes}: {error.words}"
            raise Fail(f"{needed.situation}, and {lack}. Contact {self.context.settings.contact}.") from None
        self.context.log.info(f"{needed.situation}. Rucio rule {rule.id} recalls {size_text(needed.size)}.")
        return self._wait(claim, describe_rule(rule))

    def _note_rule(self, claim: Claim, rule: Rule) -> Claim:
        earlier = self.context.record.recall_rules if claim.rule else ()
        if earlier[-1:] != (rule.id,):
            self.context.task.update(lambda record: replace(record, recall_rules=(*earlier, rule.id)))
        # A rule that was deleted ends within the hour. The claim keeps the end that it should have had.
        ends = _finite(rule.ends) if rule.seconds_left > DELETED_S else claim.rule_ends
        return self.claims.save(replace(claim, rule=rule.id, rule_ends=ends))

    def _rule_for(self, rules: InputRules, key: RuleKey, needed: RecallRequest) -> Rule:
        if key.did.name != needed.dataset:
            rules.gather(key.did, self.data.rucio_scope, needed.blocks)
        seconds = math.ceil((self.settings.max_days + _SPARE_DAYS) * DAY)
        rule = rules.add(
            key,
            seconds,
            activity=ACTIVITY,
            ask_approval=True,
            grouping="ALL",
            weight=self.data.rucio_weight or None,
            comment=f"Recall {size_text(needed.size)} for user: {key.account} dataset: {needed.dataset}",
        )
        if rule.activity != ACTIVITY or rule.seconds_left > seconds - 60:
            return rule
        # An earlier task made this rule. If that task withdrew it, setting it to STUCK makes Rucio resume it.
        withdrawn = rule.state == "SUSPENDED" and rule.seconds_left < DELETED_S
        rules.change(rule, lifetime=seconds, **({"state": "STUCK"} if withdrawn else {}))
        return rules.find(key) or rule

    def _await(self, claim: Claim) -> None:
        """Return if the blocks are on disk, and raise otherwise. It asks only Rucio, never DBS."""
        needed = self.context.artifacts.load(claim.wish, RecallRequest)
        if claim.rule is None:
            raise self._request_rule(claim, needed)
        late = self._seconds_left(claim) <= 0
        try:
            with rules_as(self.data.rucio_account, self.context.settings) as rules:
                rule = rules.find(claim.key)
                # Check the replicas too: a rule stays OK until Rucio notices that its container has grown.
                if (late or not rule or rule.state not in _UNDER_WAY) and self._on_disk(rules, needed):
                    return
        except (Retry, Fail) as error:
            raise self._wait_despite(claim, error) from None
        if rule is None and not late and len(self.context.record.recall_rules) < _MAX_RULES:
            self.context.log.warning(why_rule_is_gone(claim))
            try:
                raise self._request_rule(claim, needed)
            except Retry as error:
                raise self._wait_despite(claim, error) from None
        if rule is None:
            raise Fail(
                f"{needed.dataset} has not come from tape. {why_rule_is_gone(claim)} "
                "Submit the task again to retry."
            )
        if late:
            raise self._too_long(claim, describe_rule(rule))
        claim = self._note_rule(claim, rule)
        raise self._wait(claim, describe_rule(rule) + partial_dataset_advice(rule, claim, needed.dataset))

    def _on_disk(self, rules: InputRules, needed: RecallRequest) -> bool:
        copies = (rules.copies(Did(self.data.rucio_scope, block)) for block in needed.on_tape)
        return all(held.disk.difference(self.data.ignored_storage) for held in copies)

    def _end_wait(self) -> None:
        context = self.context
        if claim := self.claims.get(self.task):
            claim = self.claims.save(replace(claim, arrived=True))
            try:
                with self.claims.locked():
                    release(context.services, self.claims, claim)
            except (Retry, Fail) as error:
                context.log.warning(f"The recall's rule keeps its lifetime until the task ends: {error}")
        if context.record.status is Status.TAPERECALL:
            now = clock.now()
            context.task.update(
                lambda record: replace(
                    record.with_event("The input has come from tape."), status=Status.QUEUED, requeued=now
                )
            )

    def _wait(self, claim: Claim, state: str) -> Wait:
        if self.context.record.status is Status.QUEUED:
            self.context.task.update(lambda record: replace(record, status=Status.TAPERECALL))
        until = utc_time(self._deadline(claim))
        return Wait(
            f"The input is being recalled from tape. {state} The task starts by itself, or fails on {until}.",
            seconds=min(self.settings.interval_s, max(self._seconds_left(claim), 0)),
        )

    def _wait_despite(self, claim: Claim, error: Retry | Fail) -> Wait | Retry | Fail:
        """Turn an error into a Wait until the deadline, so that an outage cannot undo days of waiting."""
        if self._seconds_left(claim) <= 0:
            return error
        return self._wait(claim, f"Rucio rule {claim.rule} cannot be checked now: {error}")

    def _too_long(self, claim: Claim, state: str) -> Fail:
        return Fail(
            f"The input has not come from tape by {utc_time(self._deadline(claim))}. {state} Submit the "
            "task again to wait longer. If some is on disk, Data.partialDataset = true runs on that."
        )

    def _deadline(self, claim: Claim) -> float:
        return min(claim.since + self.settings.max_days * DAY, self.context.record.expires)

    def _seconds_left(self, claim: Claim) -> float:
        return self._deadline(claim) - clock.now()


def _finite(moment: float) -> float | None:
    return None if math.isinf(moment) else moment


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
