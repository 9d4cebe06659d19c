"""Which input may be recalled."""

from collections.abc import Mapping

import msgspec

from plugins.data.input_rules import InputRules, Rule, RuleKey
from plugins.data.on_disk import OR_PARTIAL_DATASET, only_on_tape, tape_sentence
from plugins.data.rucio import Copies
from plugins.data.rucio_client import ignoring, segment
from plugins.data.settings import DataSettings, RecallSettings
from plugins.data.web_errors import NotFound
from worker.api import DataRequest, Found, Frozen, Refuse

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
