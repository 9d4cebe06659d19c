"""Rucio rules on a task's input. Every call is safe to repeat."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from email.utils import parsedate_to_datetime

import msgspec

from plugins.data.rucio import Rucio
from plugins.data.rucio_client import Did, ignoring, segment
from plugins.data.settings import DataSettings
from worker import clock
from worker.api import Frozen, Retry, Settings, https_client

_BLOCKS_AT_ONCE = 500


class RuleKey(Frozen, frozen=True):
    """Rucio holds at most one rule with all of these alike."""

    did: Did
    account: str
    nodes: str
    copies: int = 1


class Rule(msgspec.Struct, frozen=True):
    id: str
    scope: str
    name: str
    account: str
    rse_expression: str
    copies: int
    state: str
    activity: str | None = None
    error: str | None = None
    expires_at: str | None = None
    locks_ok_cnt: int = 0
    locks_replicating_cnt: int = 0
    locks_stuck_cnt: int = 0

    @property
    def key(self) -> RuleKey:
        return RuleKey(Did(self.scope, self.name), self.account, self.rse_expression, self.copies)

    @property
    def ends(self) -> float:
        return parsedate_to_datetime(self.expires_at).timestamp() if self.expires_at else math.inf

    @property
    def seconds_left(self) -> float:
        return self.ends - clock.now()


class Rules(Rucio):
    def gather(self, container: Did, scope: str, blocks: Sequence[str]) -> None:
        """Make a container of blocks."""
        with ignoring("DataIdentifierAlreadyExists"):
            self.post(f"dids/{container.path}", {"type": "CONTAINER"})
        # Rucio refuses a whole list for one block that is there already.
        there = set(self.rows(f"dids/{container.path}/dids", Did))
        lacking = [did for block in blocks if (did := Did(scope, block)) not in there]
        for start in range(0, len(lacking), _BLOCKS_AT_ONCE):
            with ignoring("DuplicateContent"):
                self.post(f"dids/{container.path}/dids", {"dids": lacking[start : start + _BLOCKS_AT_ONCE]})

    def find(self, key: RuleKey) -> Rule | None:
        rules = self.rows("rules/", Rule, scope=key.did.scope, name=key.did.name, account=key.account)
        return next((rule for rule in rules if rule.key == key), None)

    def add(self, key: RuleKey, seconds: float, **more: object) -> Rule:
        """Return the rule, which may be an older one with other properties."""
        wish = {"dids": [key.did], "account": key.account, "rse_expression": key.nodes, "copies": key.copies}
        with ignoring("DuplicateRule"):
            self.post("rules/", {**wish, "lifetime": math.ceil(seconds), "asynchronous": True, **more})
        if rule := self.find(key):
            return rule
        raise Retry(f"Rucio took a rule for {key.did}, and does not list it.")

    def change(self, rule: Rule, **options: object) -> None:
        self.put(f"rules/{segment(rule.id)}", {"options": options})

    def remove(self, rule: Rule) -> None:
        """Rucio cuts its life to an hour."""
        self.delete(f"rules/{segment(rule.id)}")


@contextmanager
def rules_as(account: str, settings: Settings) -> Iterator[Rules]:
    data = settings.of(DataSettings)
    with https_client(settings.tls, data.request_deadline_s) as client:
        yield Rules(client, data, account)


def task_container(account: str, task: str) -> Did:
    """CRAB's name for the container of those blocks that one task needs, be it to recall or to pin them."""
    return Did(f"user.{account}", f"/TapeRecall/{task.replace(':', '.')}/USER")
