"""Decides which input may be recalled, and to which disks."""

from collections.abc import Mapping

import msgspec

from plugins.data.rucio import OR_PARTIAL_DATASET, Copies, only_on_tape, tape_sentence
from plugins.data.rucio_client import RucioClient, ignoring, segment
from plugins.data.rules import InputRules, Rule, RuleKey
from plugins.data.web import NotFound, for_each
from plugins.settings import DataSettings, RecallSettings
from worker.api import SITE_CATALOGS, Context, DataRequest, Fail, Found, Frozen, Refuse, SiteRules, some_of

ACTIVITY = "Analysis TapeRecall"
TB = 10**12
DELETED_S = 3600 + 300
"""A rule that expires sooner counts as deleted. Rucio leaves a deleted rule an hour, and clocks differ."""


class RecallRequest(Frozen, frozen=True, kw_only=True):
    """What a task needs recalled."""

    dataset: str
    blocks: tuple[str, ...]
    """The blocks that the rule covers. As in CRAB, they include those that are already on disk."""
    whole: bool
    """Whether the rule can be on the dataset itself."""
    size: int
    on_tape: tuple[str, ...]
    """The blocks that the task waits for."""
    tapes: tuple[str, ...]
    """Every tape that has a block of the rule."""
    situation: str
    """The sentence that tells the user how many blocks are only on tape, without its full stop."""


class OnTape(Refuse):
    """Says that the input needs a recall. `found` is the input as it will be after the recall.

    A caller that cannot wait need not catch it, since it is a Refuse.
    """

    def __init__(self, needed: RecallRequest, found: Found) -> None:
        super().__init__(f"{needed.situation}.", "on_tape")
        self.needed = needed
        self.found = found


class _Size(msgspec.Struct):
    bytes: int | None = None


def size_text(size: float) -> str:
    units = ((TB, "TB"), (10**9, "GB"), (10**6, "MB"))
    unit, name = next((pair for pair in units if size >= pair[0]), (1, "bytes"))
    return f"{size / unit:,.1f}".removesuffix(".0") + f" {name}"


def recall_request(
    name: str, copies: Mapping[str, Copies], data: DataRequest, settings: DataSettings
) -> RecallRequest | None:
    """Return what must be recalled, or None. Raises Refuse if the settings allow no recall of that size."""
    on_tape = only_on_tape(copies, settings.ignored_storage)
    if not on_tape or data.partial_dataset or not settings.recall.enabled:
        return None
    # A block without any complete copy would leave the rule stuck for ever.
    located = {block: held for block, held in copies.items() if held.disk or held.tape}
    chosen = bool(data.blocks or data.user_files)
    needed = RecallRequest(
        dataset=name,
        blocks=tuple(located),
        whole=not chosen and len(located) == len(copies),
        size=sum(held.size for held in located.values()),
        on_tape=tuple(on_tape),
        tapes=tuple(sorted({tape for held in located.values() for tape in held.tape})),
        situation=tape_sentence(name, copies, on_tape),
    )
    if exceeded := _exceeded_limit(needed, settings.recall, chosen=chosen):
        partly = len(on_tape) < len(located) or any(held.incomplete for held in located.values())
        other_way = OR_PARTIAL_DATASET if partly else ""
        raise Refuse(
            f"{needed.situation}. The input has {size_text(needed.size)}, and {exceeded} "
            f"have it recalled with a Rucio rule{other_way}.",
            "on_tape",
        )
    return needed


def _exceeded_limit(needed: RecallRequest, settings: RecallSettings, *, chosen: bool) -> str | None:
    """Return the limit that the recall exceeds and the first words of the remedy, or None if it is within."""
    tier = needed.dataset.rpartition("/")[2]
    fewer = "Choose fewer blocks with Data.inputBlocks, or"
    if needed.size > settings.max_tb * TB:
        return f"this service never recalls more than {size_text(settings.max_tb * TB)}. {fewer}"
    for_blocks = max(settings.any_tier_tb, settings.blocks_tb) * TB
    limit = for_blocks if chosen else settings.any_tier_tb * TB
    if tier in map(str.upper, settings.tiers) or needed.size < limit:
        return None
    if not for_blocks:
        return f"this service recalls only {', '.join(settings.tiers)}. So"
    if limit == for_blocks:
        return f"this service recalls {tier} only below {size_text(limit)}. {fewer}"
    whole = f"only below {size_text(limit)}" if limit else "never"
    chosen_ones = f"chosen blocks of {tier} below {size_text(for_blocks)}"
    return f"this service recalls {chosen_ones}, and a whole dataset {whole}. {fewer}"


def check_user(rules: InputRules, needed: RecallRequest, key: RuleKey, settings: RecallSettings) -> None:
    """Refuse unless the user has a Rucio account, and this recall fits into their `per_user_tb`."""
    try:
        rules.get(f"accounts/{segment(key.account)}", dict)
    except NotFound as error:
        if error.kind != "AccountNotFound":
            raise
        raise Refuse(
            f"{needed.situation}. A recall belongs to its user, and Rucio has no account {key.account}. "
            "Ask Rucio's operators for one.",
            "on_tape",
        ) from None
    theirs = rules.rows("rules/", Rule, account=key.account, activity=ACTIVITY)
    unfinished = {rule.key.did for rule in theirs if rule.state != "OK" and rule.seconds_left > DELETED_S}
    if key.did in unfinished:
        return
    used = 0
    for did in unfinished:
        with ignoring("DataIdentifierNotFound"):
            used += rules.get(f"dids/{did.path}", _Size, dynamic_depth="FILE").bytes or 0
    if used + needed.size >= settings.per_user_tb * TB:
        remedy = "Submit again when some have finished, or choose" if used else "Choose"
        raise Refuse(
            f"{needed.situation}. Recalling takes {size_text(needed.size)}, your unfinished recalls take "
            f"{size_text(used)}, and together they must stay below {size_text(settings.per_user_tb * TB)}. "
            f"{remedy} fewer blocks with Data.inputBlocks.",
            "recall_quota",
        )


class _Node(msgspec.Struct):
    rse: str


class _Usage(msgspec.Struct):
    used: float | None = None


def destinations(rucio: RucioClient, needed: RecallRequest, context: Context) -> str:
    """Return Rucio's expression for the storage nodes to which this task's input may be recalled.

    They are large disks on the tape's side of the Atlantic, which the task's jobs can read.
    """
    settings = context.settings.of(DataSettings)
    expression = settings.recall.destinations + _region(needed, settings.recall)
    nodes = _large_nodes(rucio, expression, settings)
    if not nodes:
        raise Fail(
            f"{needed.situation}, and there is no disk to recall to: Rucio has no large enough storage node "
            f"in {expression} (the settings data.recall). Contact {context.settings.contact}."
        )
    usable = nodes if context.request.data.ignore_locality else _readable(nodes, context)
    if not usable:
        raise Refuse(
            f"{needed.situation}. They could be recalled only to {some_of(nodes)}, where no job of this "
            "task may run. Change Site.whitelist or Site.blacklist, or set Data.ignoreLocality = true.",
            "on_tape",
        )
    return "|".join(usable)


def _region(needed: RecallRequest, settings: RecallSettings) -> str:
    tapes = [tape for tape in needed.tapes if tape not in settings.spare_tapes] or needed.tapes
    if len(tapes) != 1:
        return ""
    return settings.from_us_tape if "_US_" in tapes[0] else settings.from_other_tape


def _large_nodes(rucio: RucioClient, expression: str, settings: DataSettings) -> list[str]:
    def is_large(node: str) -> bool:
        least = settings.recall.min_node_tb * TB
        if not least:
            return True
        usages = rucio.rows(f"rses/{segment(node)}/usage", _Usage, source="static")
        return any((usage.used or 0) > least for usage in usages)

    named: set[str] = set()
    with ignoring("InvalidRSEExpression"):  # Rucio also raises this if the expression matches no node.
        named = {node.rse for node in rucio.rows("rses/", _Node, expression=expression)}
    nodes = sorted(named.difference(settings.recall.avoided, settings.ignored_storage))
    return [node for node, large in for_each(is_large, nodes, settings.concurrent_requests).items() if large]


def _readable(nodes: list[str], context: Context) -> list[str]:
    readers = context.services.plugin(SITE_CATALOGS, context.settings.sites.catalog).storage_map()
    rules = SiteRules(context.services, context.request)
    return [n for n in nodes if readers.get(n) and rules.choose(tuple(sorted(readers[n]))).sites != ()]
