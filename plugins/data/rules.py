"""Rucio rules on a task's input, and the one that pins it on disk. Every call is safe to repeat."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from email.utils import parsedate_to_datetime

import msgspec

from plugins.data.dbs_client import DATASET_NAME, dbs_instance, is_in_rucio
from plugins.data.rucio import Rucio
from plugins.data.rucio_client import Did, ignoring, segment
from plugins.settings import DataSettings
from worker.api import DAY, Context, Dataset, Fail, Frozen, Retry, Settings, clock, https_client

_BLOCKS_AT_ONCE = 500
_LONGEST_COMMENT = 250


class RuleKey(Frozen, frozen=True):
    """What identifies a rule. Rucio refuses a second rule with the same four values."""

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


class InputRules(Rucio):
    def gather(self, container: Did, scope: str, blocks: Sequence[str]) -> None:
        """Create the container if it does not exist, and attach the blocks to it."""
        with ignoring("DataIdentifierAlreadyExists"):
            self.post(f"dids/{container.path}", {"type": "CONTAINER"})
        # Rucio refuses the whole list if one of its blocks is already attached.
        there = set(self.rows(f"dids/{container.path}/dids", Did))
        lacking = [did for block in blocks if (did := Did(scope, block)) not in there]
        for start in range(0, len(lacking), _BLOCKS_AT_ONCE):
            with ignoring("DuplicateContent"):
                self.post(f"dids/{container.path}/dids", {"dids": lacking[start : start + _BLOCKS_AT_ONCE]})

    def find(self, key: RuleKey) -> Rule | None:
        rules = self.rows("rules/", Rule, scope=key.did.scope, name=key.did.name, account=key.account)
        return next((rule for rule in rules if rule.key == key), None)

    def add(self, key: RuleKey, seconds: float, comment: str, **more: object) -> Rule:
        """Create the rule and return it. If one with this key exists, that one is returned unchanged."""
        body = {"dids": [key.did], "account": key.account, "rse_expression": key.nodes, "copies": key.copies}
        body["comment"] = comment[:_LONGEST_COMMENT]
        with ignoring("DuplicateRule"):
            self.post("rules/", {**body, "lifetime": math.ceil(seconds), "asynchronous": True, **more})
        if rule := self.find(key):
            return rule
        raise Retry(f"Rucio accepted a rule for {key.did}, but does not list it.")

    def change(self, rule: Rule, **options: object) -> None:
        self.put(f"rules/{segment(rule.id)}", {"options": options})

    def remove(self, rule: Rule) -> None:
        """Delete the rule. Rucio does not remove it at once, but shortens its lifetime to an hour."""
        self.delete(f"rules/{segment(rule.id)}")


@contextmanager
def rules_as(account: str, settings: Settings) -> Iterator[InputRules]:
    data = settings.of(DataSettings)
    with https_client(settings.tls, data.request_deadline_s) as client:
        yield InputRules(client, data, account)


def task_container(account: str, task: str) -> Did:
    """Return CRAB's name for the container that holds one task's blocks, for a recall or a pin."""
    return Did(f"user.{account}", f"/TapeRecall/{task.replace(':', '.')}/USER")


ACTIVITY = "Analysis Input"


def pin(context: Context, dataset: Dataset) -> list[str]:
    """Pin the task's input, or return a warning if that fails.

    As in CRAB, a Rucio container and a secondary dataset are not pinned.
    """
    data, settings = context.request.data, context.settings.of(DataSettings)
    name = (data.dataset or "").strip()
    if not (settings.pin.enabled and DATASET_NAME.fullmatch(name)):
        return []
    if not is_in_rucio(name, dbs_instance(data.dbs_url, settings)):
        return []
    # A rule on the whole dataset would also copy the blocks that the task does not read.
    narrowed = data.blocks or data.user_files or data.partial_dataset
    whole = not narrowed and all(file.sites != () for file in dataset.files)
    blocks = None if whole else sorted({file.block for file in dataset.files if file.sites != ()})
    try:
        rule_id = _pin(context, name, blocks)
    except (Retry, Fail) as error:
        return [f"The input is not pinned, so it could leave the disk while jobs still need it. {error}"]
    context.log.info(f"Rucio rule {rule_id} keeps the input on disk.")
    return []


def _pin(context: Context, name: str, blocks: list[str] | None) -> str:
    settings = context.settings.of(DataSettings)
    account = settings.pin.account
    did = task_container(account, context.request.name) if blocks else Did(settings.rucio_scope, name)
    key, grouping = RuleKey(did, account, settings.pin.nodes), "DATASET"
    seconds: float = context.settings.limits.lifetime_days * DAY
    if "MINIAOD" in name and not blocks:
        key, grouping = RuleKey(did, account, settings.pin.miniaod_nodes, settings.pin.miniaod_copies), "ALL"
        seconds = settings.pin.miniaod_days * DAY
    comment = f"Lock {'part of ' if blocks else ''}dataset: {name} for user: {context.request.user.name}"
    with rules_as(account, context.settings) as rules:
        if blocks:
            rules.gather(did, settings.rucio_scope, blocks)
        weight = settings.rucio_weight or None
        rule = rules.add(key, seconds, comment, activity=ACTIVITY, grouping=grouping, weight=weight)
        if rule.seconds_left < seconds - 60:  # An earlier task made the rule, so extend it.
            rules.change(rule, lifetime=math.ceil(seconds))
    return rule.id
