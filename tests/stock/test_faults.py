"""A short run of `make chaos`, with its audit."""

import random

from tests.chaos.data_faults import DataFaults
from tests.chaos.orders import draw
from tests.chaos.run import Chaos, draw_faults
from tests.stock.pool import SETTINGS

# This spool folder is on the machine's own disk.
KINDS = [kind for kind in DataFaults.KINDS if kind != "fill_spool"]


def test_the_audit_finds_nothing_after_each_kind_of_fault(pool, tmp_path):
    rng = random.Random(2)
    groups, faults = draw(rng, 16, largest=12, aimed_share=0.2), draw_faults(rng, len(KINDS), KINDS)
    report = Chaos(tmp_path / "service", pool, seed=2, settings=SETTINGS).run(groups, faults)

    print(report)
    assert not any(report.findings.counts.values()), report
    assert report.outcomes["whole"] and report.counts["resubmits"], report
    assert report.faults.total() >= 20, report
