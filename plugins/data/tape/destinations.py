"""Where to recall to: a large disk on the tape's side of the Atlantic, that the task's jobs can read."""

import msgspec

from plugins.data.rucio_client import RucioClient, ignoring, segment
from plugins.data.settings import DataSettings, RecallSettings
from plugins.data.tape.policy import TB, RecallRequest
from plugins.data.web import for_each
from worker.api import SITE_CATALOGS, Context, Fail, Refuse, SiteRules, some_of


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
