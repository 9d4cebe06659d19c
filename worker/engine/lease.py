"""A step's exclusive, renewed hold on its task."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from redis import RedisError

from worker.contracts.store import RedisCommand, SeatClaim, TaskStore, UnknownTask, Write
from worker.errors import LeaseLost
from worker.model.base import replace
from worker.model.jobs import Nodes
from worker.model.record import Change, Record
from worker.model.states import Status

EARLY_S = 0.25
"""A message may arrive this much before it is due, since clocks and timers are not exact."""


class Lease:
    """Safety rests on the lease's number, which every write shows. Time only decides when it passes on."""

    def __init__(self, store: TaskStore, lease_s: float, claimed: Record, log_lines: list[str]) -> None:
        self._store = store
        self._lease_s = lease_s
        self._claimed = claimed
        self._log_lines = log_lines
        self.record = claimed

    @classmethod
    def claim(
        cls, store: TaskStore, lease_s: float, name: str, action: str, turn: int, log_lines: list[str]
    ) -> "Lease":
        """Raise LeaseLost if the message does not match the record."""

        def take(record: Record) -> Record:
            step, now = record.step, time.time()
            if not step or step.turn != turn or step.actions[:1] != (action,):
                raise LeaseLost("the task has moved on")
            if step.parked or step.due > now + EARLY_S:
                raise LeaseLost("the step is not due")
            if step.lease_until is not None and step.lease_until > now:
                raise LeaseLost("another process is running this step")
            until = now + lease_s
            crashes = step.crashes + (step.lease_until is not None)
            return replace(
                record,
                lease=record.lease + 1,
                status=Status.QUEUED if record.status is Status.NEW else record.status,
                step=replace(step, lease_until=until, overdue=until, crashes=crashes),
            )

        try:
            return cls(store, lease_s, store.update(name, take), log_lines)
        except UnknownTask:
            raise LeaseLost("there is no such task") from None

    def has_news(self, record: Record) -> bool:
        return record.news != self._claimed.news

    def nodes(self, numbers: Sequence[int]) -> dict[int, Nodes]:
        return self._store.nodes(self.record.name, numbers)

    def update(
        self,
        change: Change,
        seat: SeatClaim | None = None,
        nodes: Mapping[int, Nodes] | None = None,
        also: Sequence[RedisCommand] = (),
    ) -> Record:
        lines = list(self._log_lines)
        self.record = self._fenced(
            lambda record: Write(change(record), nodes or {}, log=lines, seat=seat, also=also)
        )
        del self._log_lines[: len(lines)]
        return self.record

    @contextmanager
    def renewed(self) -> Iterator[None]:
        finished = threading.Event()
        lease_s = self._lease_s

        def extend(record: Record) -> Record:
            assert record.step
            until = time.time() + lease_s
            return replace(record, step=replace(record.step, lease_until=until, overdue=until))

        def renew() -> None:
            with suppress(LeaseLost):
                while not finished.wait(lease_s / 4):
                    with suppress(RedisError):
                        self._fenced(extend)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    def _fenced(self, change: Callable[[Record], Record | Write]) -> Record:
        def if_still_ours(record: Record) -> Record | Write:
            if record.lease != self._claimed.lease or not record.step or record.step.lease_until is None:
                raise LeaseLost("the task has passed to another step")
            return change(record)

        return self._store.update(self.record.name, if_still_ours, known=self.record)
