"""A task's way through a recall: claim a rule, have it made, wait for its data, go on."""

import math
from collections.abc import Callable

from plugins.data.input_rules import Rule, RuleKey, Rules, rules_as, task_container
from plugins.data.rucio_client import Did
from plugins.data.settings import DataSettings
from plugins.data.tape.claims import Busy, Claim, Claims
from plugins.data.tape.destinations import destinations
from plugins.data.tape.policy import ACTIVITY, DELETED_S, OnTape, Wish, amount, check_user
from plugins.data.tape.progress import advice, loss, progress, when
from plugins.data.tape.release import release
from plugins.data.web_errors import Answered
from worker import clock
from worker.api import Context, Fail, Found, Retry, Status, Wait, replace
from worker.model.base import DAY

_SPARE_DAYS = 7
"""A rule outlasts the wait by this much."""
_BUSY_S = 5
_UNDER_WAY = ("WAITING_APPROVAL", "INJECT", "REPLICATING")
_NO_ROOM = ("InsufficientTargetRSEs", "InsufficientAccountLimit", "FullStorage", "InvalidRuleWeight")


def with_recall(context: Context, discover: Callable[[], Found]) -> Found:
    """Return what `discover` finds once it is on disk, and raise Wait until then."""
    if not context.services.offline:
        return _Recall(context).provide(discover)
    try:
        return discover()
    except OnTape as lack:
        warning = (
            f"{lack.wish.situation}. The task would first wait for a recall of {amount(lack.wish.size)}."
        )
        return Found(lack.found.dataset, [*lack.found.warnings, warning], lack.found.unusable)


class _Recall:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.task = context.request.name
        self.data = context.settings.of(DataSettings)
        self.settings = self.data.recall
        self.claims = Claims(context.services, context.request.user.name)

    def provide(self, discover: Callable[[], Found]) -> Found:
        claim = self.claims.get(self.task)
        # An older claim is from before the submission was started again.
        if claim and (claim.arrived or claim.since < (self.context.record.requeued or 0)):
            claim = None
        if claim:
            self._await(claim)
        try:
            found = discover()
        except OnTape as lack:
            raise self._ask(self._claim(lack.wish, claim), lack.wish) from None
        except (Retry, Fail) as error:
            if claim is None:
                raise
            raise self._patience(claim, error) from None
        self._go_on()
        return found

    def _claim(self, wish: Wish, earlier: Claim | None) -> Claim:
        """With an `earlier` claim the input has grown, or left the disk again, and the same rule goes on."""
        context = self.context
        if earlier:
            if self._seconds_left(earlier) <= 0:
                raise self._too_long(earlier, f"{wish.situation}.")
            return self.claims.save(replace(earlier, rule=None, wish=context.artifacts.save(wish)))
        with rules_as(self.settings.account, context.settings) as rules:
            nodes = destinations(rules, wish, context)
        whole = Did(self.data.rucio_scope, wish.dataset)
        did = whole if wish.whole else task_container(self.settings.account, self.task)
        key = RuleKey(did, context.request.user.name, nodes)
        claim = Claim(task=self.task, key=key, wish=context.artifacts.save(wish), since=clock.now())
        return self.claims.save(claim)

    def _ask(self, claim: Claim, wish: Wish) -> Wait:
        """Make the claim's rule, or join it."""
        try:
            with (
                self.claims.locked(),
                rules_as(self.settings.account, self.context.settings) as rules,
            ):
                # Raises if the task has been killed. A later kill finds the claim, and waits for the lock.
                self.context.task.update(lambda record: record)
                self.claims.save(claim)
                check_user(rules, wish, claim.key, self.settings)
                rule = self._rule_for(rules, claim.key, wish)
                claim = self.claims.save(replace(claim, rule=rule.id, rule_ends=_finite(rule.ends)))
        except Busy:
            return Wait(f"{wish.situation}. Their recall is about to be asked for.", seconds=_BUSY_S)
        except Answered as error:
            if error.kind not in _NO_ROOM:
                raise
            lack = f"Rucio has no room for them at {claim.key.nodes}: {error.words}"
            raise Fail(f"{wish.situation}, and {lack}. Contact {self.context.settings.contact}.") from None
        self.context.log.info(f"{wish.situation}. Rucio rule {rule.id} recalls {amount(wish.size)}.")
        return self._wait(claim, progress(rule))

    def _rule_for(self, rules: Rules, key: RuleKey, wish: Wish) -> Rule:
        if key.did.name != wish.dataset:
            rules.gather(key.did, self.data.rucio_scope, wish.blocks)
        seconds = math.ceil((self.settings.max_days + _SPARE_DAYS) * DAY)
        rule = rules.add(
            key,
            seconds,
            activity=ACTIVITY,
            ask_approval=True,
            grouping="ALL",
            weight=self.data.rucio_weight or None,
            comment=f"Recall {amount(wish.size)} for user: {key.account} dataset: {wish.dataset}"[:255],
        )
        if rule.activity != ACTIVITY or rule.seconds_left > seconds - 60:
            return rule
        # An earlier task's. If that one withdrew it, STUCK is the state from which Rucio takes it up again.
        withdrawn = rule.state == "SUSPENDED" and rule.seconds_left < DELETED_S
        rules.change(rule, lifetime=seconds, **({"state": "STUCK"} if withdrawn else {}))
        return rules.find(key) or rule

    def _await(self, claim: Claim) -> None:
        """Return only when the blocks are on disk. Costs DBS nothing, and Rucio little."""
        wish = self.context.artifacts.load(claim.wish, Wish)
        if claim.rule is None:
            raise self._ask(claim, wish)
        late = self._seconds_left(claim) <= 0
        try:
            with rules_as(self.data.rucio_account, self.context.settings) as rules:
                rule = rules.find(claim.key)
                # Its state alone proves nothing: it is OK before Rucio has noticed new files.
                if (late or not rule or rule.state not in _UNDER_WAY) and self._on_disk(rules, wish):
                    return
        except (Retry, Fail) as error:
            raise self._patience(claim, error) from None
        if rule is None:
            raise Fail(
                f"{wish.dataset} has not come from tape. {loss(claim)} Submit the task again to ask anew."
            )
        if late:
            raise self._too_long(claim, progress(rule))
        if rule.seconds_left > DELETED_S and _finite(rule.ends) != claim.rule_ends:
            self.claims.save(replace(claim, rule_ends=_finite(rule.ends)))
        raise self._wait(claim, progress(rule) + advice(rule, claim, wish.dataset), rule.ends)

    def _on_disk(self, rules: Rules, wish: Wish) -> bool:
        copies = (rules.copies(Did(self.data.rucio_scope, block)) for block in wish.on_tape)
        return all(held.disk.difference(self.data.ignored_storage) for held in copies)

    def _go_on(self) -> None:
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

    def _wait(self, claim: Claim, news: str, rule_ends: float = math.inf) -> Wait:
        if self.context.record.status is Status.QUEUED:
            self.context.task.update(lambda record: replace(record, status=Status.TAPERECALL))
        until = when(min(self._deadline(claim), rule_ends))
        return Wait(
            f"The input is being recalled from tape. {news} The task starts by itself, or fails on {until}.",
            seconds=min(self.settings.interval_s, max(self._seconds_left(claim), 0)),
        )

    def _patience(self, claim: Claim, error: Retry | Fail) -> Wait | Retry | Fail:
        """An outage, or a fault of ours, should not cost a task the days that it has waited."""
        if self._seconds_left(claim) <= 0:
            return error
        return self._wait(claim, f"Rucio rule {claim.rule} cannot be checked now: {error}")

    def _too_long(self, claim: Claim, news: str) -> Fail:
        return Fail(
            f"The input has not come from tape by {when(self._deadline(claim))}. {news} Submit the "
            "task again to wait longer. If some is on disk, Data.partialDataset = true runs on that."
        )

    def _deadline(self, claim: Claim) -> float:
        return min(claim.since + self.settings.max_days * DAY, self.context.record.expires)

    def _seconds_left(self, claim: Claim) -> float:
        return self._deadline(claim) - clock.now()


def _finite(moment: float) -> float | None:
    return None if math.isinf(moment) else moment
