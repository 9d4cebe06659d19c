"""Which input may be recalled."""

from collections.abc import Mapping

import msgspec

from plugins.data.input_rules import Rule, RuleKey, Rules
from plugins.data.on_disk import only_on_tape, tape_sentence
from plugins.data.rucio import Copies
from plugins.data.rucio_client import ignoring, segment
from plugins.data.settings import DataSettings, RecallSettings
from plugins.data.web_errors import NotFound
from worker.api import DataRequest, Found, Frozen, Refuse

ACTIVITY = "Analysis TapeRecall"
TB = 10**12
DELETED_S = 3600 + 300
"""A rule with less to live has been deleted: Rucio leaves it an hour, and clocks differ."""


class Wish(Frozen, frozen=True, kw_only=True):
    """What a task needs recalled."""

    dataset: str
    blocks: tuple[str, ...]
    """As in CRAB, the rule is also for those that are on disk."""
    whole: bool
    """Whether the rule can be on the dataset itself."""
    size: int
    on_tape: tuple[str, ...]
    """The blocks that the task waits for."""
    tapes: tuple[str, ...]
    """Every tape that has a block of the rule."""
    situation: str


class OnTape(Refuse):
    """To a caller that cannot wait, it is a refusal. `found` is the input as it will be."""

    def __init__(self, wish: Wish, found: Found) -> None:
        super().__init__(f"{wish.situation}.", "on_tape")
        self.wish = wish
        self.found = found


class _Size(msgspec.Struct):
    bytes: int | None = None


def amount(size: float) -> str:
    units = ((TB, "TB"), (10**9, "GB"), (10**6, "MB"))
    unit, name = next((pair for pair in units if size >= pair[0]), (1, "bytes"))
    return f"{size / unit:,.1f}".removesuffix(".0") + f" {name}"


def wish_for(
    name: str, copies: Mapping[str, Copies], data: DataRequest, settings: DataSettings
) -> Wish | None:
    """Return None if nothing is to be recalled. Raises Refuse if it would be too much."""
    on_tape = only_on_tape(copies, settings.ignored_storage)
    if not on_tape or data.partial_dataset or not settings.recall.enabled:
        return None
    # A block without any complete copy would leave the rule stuck for ever.
    located = {block: held for block, held in copies.items() if held.disk or held.tape}
    chosen = bool(data.blocks or data.user_files)
    wish = Wish(
        dataset=name,
        blocks=tuple(located),
        whole=not chosen and len(located) == len(copies),
        size=sum(held.size for held in located.values()),
        on_tape=tuple(on_tape),
        tapes=tuple(sorted({tape for held in located.values() for tape in held.tape})),
        situation=tape_sentence(name, copies, on_tape),
    )
    if objection := _objection(wish, settings.recall, chosen=chosen):
        partly = len(on_tape) < len(located) or any(held.incomplete for held in located.values())
        other_way = ", or set Data.partialDataset = true to run on what is on disk" * partly
        raise Refuse(
            f"{wish.situation}. The input has {amount(wish.size)}, and {objection} "
            f"have it recalled with a Rucio rule{other_way}.",
            "on_tape",
        )
    return wish


def _objection(wish: Wish, settings: RecallSettings, *, chosen: bool) -> str | None:
    """Return the limit that is passed, and the beginning of the remedy."""
    tier = wish.dataset.rpartition("/")[2]
    fewer = "Choose fewer blocks with Data.inputBlocks, or"
    if wish.size > settings.max_tb * TB:
        return f"this service never recalls more than {amount(settings.max_tb * TB)}. {fewer}"
    for_blocks = max(settings.any_tier_tb, settings.blocks_tb) * TB
    limit = for_blocks if chosen else settings.any_tier_tb * TB
    if tier in map(str.upper, settings.tiers) or wish.size < limit:
        return None
    if not for_blocks:
        return f"this service recalls only {', '.join(settings.tiers)}. So"
    if limit == for_blocks:
        return f"this service recalls {tier} only below {amount(limit)}. {fewer}"
    whole = f"only below {amount(limit)}" if limit else "never"
    chosen_ones = f"chosen blocks of {tier} below {amount(for_blocks)}"
    return f"this service recalls {chosen_ones}, and a whole dataset {whole}. {fewer}"


def check_user(rules: Rules, wish: Wish, key: RuleKey, settings: RecallSettings) -> None:
    """Refuse unless the user has an account, and room for this beside their unfinished recalls."""
    try:
        rules.get(f"accounts/{segment(key.account)}", dict)
    except NotFound as error:
        if error.kind != "AccountNotFound":
            raise
        raise Refuse(
            f"{wish.situation}. A recall belongs to its user, and Rucio has no account {key.account}. "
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
    if used + wish.size >= settings.per_user_tb * TB:
        remedy = "Submit again when some have finished, or choose" if used else "Choose"
        raise Refuse(
            f"{wish.situation}. Recalling takes {amount(wish.size)}, your unfinished recalls take "
            f"{amount(used)}, and together they must stay below {amount(settings.per_user_tb * TB)}. "
            f"{remedy} fewer blocks with Data.inputBlocks.",
            "recall_quota",
        )
