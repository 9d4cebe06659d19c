"""A real collector, filled with made-up slots. Functions of a collector run in the gateway."""

import socket
import time
from contextlib import contextmanager
from itertools import islice

import classad2
import htcondor2

from tests.support.waiting import eventually
from worker.settings import Settings
from worker.settings.core import ScheddSettings
from worker.sites.slots import PROJECTION, WHOLE_SLOTS, query_shapes, shapes_of
from worker.stack.pool import Pool


@contextmanager
def empty_collector(folder):
    """Yield a pool that has only its collector, and settings that name it."""
    pool = Pool(folder, "DAEMON_LIST = MASTER COLLECTOR\n")
    try:
        pool.wait_until(lambda: _listens(pool.collector))
        patient = ScheddSettings(call_deadline_s=200)
        yield pool, Settings(collector=pool.collector, condor_config=str(pool.client_config), schedds=patient)
    finally:
        pool.stop()


def _listens(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def advertise(collector, texts):
    ads = (classad2.ClassAd(text) for text in texts)
    count = 0
    while batch := list(islice(ads, 1000)):
        for ad in batch:
            count += 1
            ad.update({"MyType": "Machine", "Name": f"slot{count}@slots.test", "MyAddress": "<127.0.0.1:1>"})
        collector.advertise(batch, "UPDATE_STARTD_AD")
    eventually(
        lambda: len(collector.query(htcondor2.AdType.Startd, "true", ["Name"])) == count, "all the slots"
    )


class Watched:
    """A collector that notes how long its replies take, and how many ads come with their policy."""

    def __init__(self, collector):
        self._collector = collector
        self.seconds = 0.0
        self.whole_ads = 0

    def query(self, kind, constraint, projection):
        started = time.perf_counter()
        ads = self._collector.query(kind, constraint, projection)
        self.seconds += time.perf_counter() - started
        self.whole_ads += len(ads) * ("Requirements" in projection)
        return ads


def counted_query(collector):
    watched = Watched(collector)
    return query_shapes(watched, ()), watched.whole_ads


def whole_shapes(collector):
    return shapes_of(collector.query(htcondor2.AdType.Startd, WHOLE_SLOTS, list(PROJECTION)))
