"""The copy of a round in its bundle. After a restore of Redis, the round is rebuilt from it."""

from worker.model.base import ArtifactRef, Format, Frozen
from worker.model.jobs import Nodes
from worker.model.record import Round


class RoundCopy(Frozen, frozen=True, kw_only=True):
    _format = Format(2)

    round: Round
    nodes: Nodes
    artifacts: dict[str, ArtifactRef] = {}
    groups: tuple[str, ...] = ()
    excused: tuple[str, ...] = ()
