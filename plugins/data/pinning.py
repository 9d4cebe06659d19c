"""Keeps the dataset that a task reads on disk, with a Rucio rule."""

import math

from plugins.data.input_rules import RuleKey, rules_as, task_container
from plugins.data.names import DATASET_NAME, dbs_instance, is_in_rucio
from plugins.data.rucio_client import Did
from plugins.data.settings import DataSettings
from worker.api import DAY, Context, Dataset, Fail, Retry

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
        rule = rules.add(
            key, seconds, activity=ACTIVITY, grouping=grouping, weight=weight, comment=comment[:255]
        )
        if rule.seconds_left < seconds - 60:  # An earlier task made the rule, so extend it.
            rules.change(rule, lifetime=math.ceil(seconds))
    return rule.id
