"""Ends a recall's rule when no task waits for it any more."""

import math

from plugins.data.input_rules import rules_as
from plugins.data.rucio_client import ignoring
from plugins.data.settings import DataSettings
from plugins.data.tape.claims import Claim, Claims
from plugins.data.tape.policy import ACTIVITY
from worker.api import DAY, EventKind, Listener, Services, TaskEvent, Unreadable, get_logger


class ReleaseRecalls(Listener):
    """Releases the rules of ended tasks. It is a listener, so that a kill never has to wait for Rucio."""

    def in_use(self) -> bool:
        return bool(self.settings.of(DataSettings).rucio_url)

    def hear(self, event: TaskEvent) -> None:
        if event.kind is not EventKind.TASK_ENDED:
            return
        claims = Claims(self.services, event.user)
        # Check all the user's claims: the step of a killed task may store its claim after that task's event.
        for task in [claim.task for claim in claims.all() if not _is_active(self.services, claim)]:
            with claims.locked():
                claim = claims.get(task)
                if claim and not _is_active(self.services, claim):  # The task may have been restarted since.
                    release(self.services, claims, claim)
                    claims.drop(claim)


def _is_active(services: Services, claim: Claim) -> bool:
    try:
        record = services.store.get(claim.task)
    except Unreadable:
        return True  # A task with a damaged record keeps its rule until it is repaired or purged.
    return record is not None and not record.ended


def release(services: Services, claims: Claims, claim: Claim) -> None:
    """Withdraw the rule, or shorten it to `keep_days` if its data has arrived. The caller holds the lock."""
    sharers = [
        c for c in claims.all() if c.key == claim.key and c.task != claim.task and _is_active(services, c)
    ]
    if not all(other.arrived for other in sharers):
        return
    settings = services.settings.of(DataSettings).recall
    with rules_as(settings.account, services.settings) as rules, ignoring("RuleNotFound"):
        rule = rules.find(claim.key)
        if rule is None or rule.activity != ACTIVITY:  # Never touch a rule that the user made.
            return
        if claim.arrived or sharers or rule.state == "OK":
            if rule.seconds_left > settings.keep_days * DAY:
                rules.change(rule, lifetime=math.ceil(settings.keep_days * DAY))
            return
        rules.remove(rule)
        # A deleted rule lives for another hour, and would go on requesting files unless it is suspended.
        if rule.state != "WAITING_APPROVAL":
            rules.change(rule, state="SUSPENDED")
    get_logger().info(f"Withdrew Rucio rule {rule.id}.", task=claim.task)
