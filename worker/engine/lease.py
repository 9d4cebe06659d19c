"""The lease that lets only one process at a time run a task's step."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

from redis import RedisError

from worker import clock
from worker.contracts.storage import DagSlot, RedisCommand, TaskStore, UnknownTask, Write
from worker.errors import LeaseLost
from worker.logs import get_logger
from worker.model.base import replace
from worker.model.jobs import Nodes
from worker.model.record import Change, Record
from worker.model.states import Status

EARLY_S = 0.25
"""A message may arrive this much before it is due, since clocks and timers are not exact."""


class Lease:
    """Every write checks the lease's number, so a process that has lost the lease can change nothing.

    The lease's time only decides when another process may take it.
    """

    last_held = 0.0
    """When this process last took or renewed a lease, which shows that it runs steps."""

    def __init__(self, store: TaskStore, lease_s: float, claimed: Record, log_lines: list[str]) -> None:
        self._store = store
        self._lease_s = lease_s
        self._claimed = claimed
        self._log_lines = log_lines
        self._renewed_at = time.monotonic()
        self._is_writing_jobs = False
        self.record = claimed
        Lease.last_held = clock.now()

    @classmethod
    def claim(
        cls, store: TaskStore, lease_s: float, name: str, action: str, turn: int, log_lines: list[str]
    ) -> "Lease":
        """Raise LeaseLost if the message does not match the record."""

        def take(record: Record) -> Record:
            step, now = record.step, clock.now()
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

    def was_woken(self, record: Record) -> bool:
        return record.news != self._claimed.news

    def nodes(self, numbers: Sequence[int]) -> dict[int, Nodes]:
        return self._store.nodes(self.record.name, numbers)

    def update(
        self,
        change: Change,
        dag_slot: DagSlot | None = None,
        nodes: Mapping[int, Nodes] | None = None,
        also: Sequence[RedisCommand] = (),
    ) -> Record:
        lines = list(self._log_lines)
        # The write of many jobs can outlast the time between two renewals, each of which would restart it.
        self._is_writing_jobs = bool(nodes)
        try:
            self.record = self._update_if_held(
                lambda record: Write(change(record), nodes or {}, log=lines, dag_slot=dag_slot, also=also)
            )
        finally:
            self._is_writing_jobs = False
        del self._log_lines[: len(lines)]
        return self.record

    @contextmanager
    def renewed(self) -> Iterator[None]:
        held = _renewed_leases(os.getpid(), self._lease_s)
        held.add(self)
        try:
            yield
        finally:
            held.discard(self)

    def renew_if_due(self) -> None:
        def extend(record: Record) -> Record:
            assert record.step
            until = clock.now() + self._lease_s
            return replace(record, step=replace(record.step, lease_until=until, overdue=until))

        if time.monotonic() - self._renewed_at >= self._lease_s / 8 and not self._is_writing_jobs:
            self._update_if_held(extend)
            self._renewed_at, Lease.last_held = time.monotonic(), clock.now()

    def _update_if_held(self, change: Callable[[Record], Record | Write]) -> Record:
        def if_still_ours(record: Record) -> Record | Write:
            if record.lease != self._claimed.lease or not record.step or record.step.lease_until is None:
                raise LeaseLost("the task has passed to another step")
            return change(record)

        return self._store.update(self.record.name, if_still_ours, known=self.record)


@cache
def _renewed_leases(_process: int, lease_s: float) -> set[Lease]:
    """Return the leases that this process keeps renewing.

    One thread renews them all, since starting a thread for each would slow short steps down.
    """
    held: set[Lease] = set()

    def keep_renewing() -> None:
        while True:
            time.sleep(lease_s / 8)
            for lease in held.copy():
                try:
                    lease.renew_if_due()
                except (LeaseLost, RedisError):
                    pass
                except Exception as error:  # one damaged record must not stop the others
                    get_logger().warning(
                        f"The running step cannot write to its task: {error}", task=lease.record.name
                    )

    threading.Thread(target=keep_renewing, daemon=True).start()
    return held
