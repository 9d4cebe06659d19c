"""Keeps each task with the TaskWorker that began it, while CRAB's own runs beside us.

We claim every row. The old worker has `is_canary`, so it takes only HOLDING rows that have its name. A
handover is one call that sets `tw_name`: until crabserver applies it, the row is ours for the next poll.
While the old worker runs we never take a row back, because it may have read the row already.
"""

import time
import zlib
from contextlib import suppress

from plugins.crabserver.clients import Row, UnclearServerError, clients_of
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import Store
from worker.api import Command, Services, clock

RECENT_MIN = 30
"""A second claimer is noticed by the tasks that it has taken within this time."""
_UNCLAIMED = "NotKnownYet"


def hand_over(services: Services, name: str, old_worker: str) -> str | None:
    """Give a claimed row to the old worker if it belongs there. Return None if it is for us to take."""
    rest = clients_of(services).rest
    row = rest.row(name)
    if (row.status, row.columns.get("tw_name")) != ("HOLDING", services.settings.name):
        return "taken already"
    if not _belongs_to_old_worker(services, name, row):
        return None
    Store(services).note_handover(name)
    rest.assign(name, old_worker)
    return f"handed to {old_worker}"


def _belongs_to_old_worker(services: Services, name: str, row: Row) -> bool:
    # An unknown command would crash the old worker's main loop, so we refuse it ourselves.
    if row.command not in set(Command) or _is_ours(services, name, row):
        return False
    # A failed submission, a dry run and a recall from tape all come back as SUBMIT.
    begun = any(row.columns.get(column) for column in ("clusterid", "tm_task_failure", "tm_ddm_reqid"))
    if begun or row.columns.get("tm_uploaded") == "T" or row.command != Command.SUBMIT:
        return True
    share = services.settings.of(CrabserverSettings).share_percent or 0
    return Store(services).decide_handover(name, zlib.crc32(name.encode()) % 100 >= share)


def _is_ours(services: Services, name: str, row: Row) -> bool:
    """The row is asked first, since it outlasts our record. Only we write `tm_start_injection`."""
    web_url, folder = services.settings.of(CrabserverSettings).web_url, row.columns.get("tm_user_webdir")
    if row.columns.get("tm_start_injection"):
        return True
    if web_url and folder and folder.startswith(f"{web_url.rstrip('/')}/"):
        return True
    record = services.store.get(name)
    # A record without rounds did not submit the row's DAG. Our kill of an old task leaves such a record.
    return record is not None and bool(record.rounds or not row.columns.get("clusterid"))


def room_for_new_tasks(services: Services) -> int:
    """Return how many WAITING rows to claim. The old worker takes its rows in no order, so a flood of new
    tasks there would delay its kills."""
    settings = services.settings.of(CrabserverSettings)
    if settings.beside and settings.share_percent != 100:
        with suppress(UnclearServerError):
            waiting = clients_of(services).rest.records("HOLDING", settings.batch, settings.beside)
            return settings.batch - len(waiting)
    return settings.batch


def taken_by_others(services: Services) -> str | None:
    """Name a second claimer: one that has a task which came while we claimed, and which we did not give it.

    This is only reported. We go on claiming, since a task's owner can write any name into its row.
    """
    rest, store = clients_of(services).rest, Store(services)
    if (claiming_since := store.claiming_since()) is None:
        return None
    since = time.gmtime(max(claiming_since, clock.now() - 60 * RECENT_MIN))
    counts = rest.get("task", subresource="counttasksbyuserandstatus", minutes=RECENT_MIN)
    for user in sorted({user for user, _, _ in counts}):
        for name, _, worker, _ in rest.get("workflow", username=user, timestamp=time.strftime("%F", since)):
            # A task's name begins with the time of its submission.
            is_recent = name[:13] > time.strftime("%y%m%d_%H%M%S", since)
            if is_recent and worker not in (services.settings.name, _UNCLAIMED) and not store.handover(name):
                return f"{worker} has {name}, which we did not hand over. Two claimers may run a task twice."
    return None
