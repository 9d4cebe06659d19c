"""A worker's memory over several bursts, and around one very large task."""

from collections import Counter

import psutil

from tests.bench.service import Product, deployment
from tests.bench.splitting_dataset import write_dataset
from worker.model.states import Status
from worker.planning import scratch_artifacts

BURST = 1000
BURSTS = 3


def resident_mb(product):
    """By kind of process. Proportional sizes would creep up as forked pages are copied, with no leak."""
    main = psutil.Process(product.worker.process.pid)
    sizes = Counter(main=main.memory_info().rss / 2**20)
    for child in main.children():
        kind = "housekeeper" if "worker.engine.housekeeper" in child.cmdline() else "pool"
        sizes[kind] += child.memory_info().rss / 2**20
        for helper in child.children():
            sizes["largest helper"] = max(sizes["largest helper"], helper.memory_info().rss / 2**20)
    return sizes


def peak_of_a_large_task(service, product):
    folder = service.folder / "large"
    write_dataset(folder, 10_000)
    data = {"splitting": "LumiBased", "unitsPerJob": 93, "totalUnits": 0, "ignoreLocality": True}
    data |= {"catalog": str(folder / "catalog.json"), "lumiMask": str(folder / "mask.json")}
    name = service.submit(
        service.task(JobType={"pluginName": "Analysis"}, Data=data, Ads={"TestStayIdle": True})
    )
    peak = resident_mb(product)
    while (record := service.store.get(name)).status in (Status.NEW, Status.QUEUED):
        peak |= resident_mb(product)
    assert record.status is Status.SUBMITTED and record.rounds[0].size > 9900, record
    return peak


def bursts(service, product):
    for number in range(1, BURSTS + 1):
        product.seconds_for(BURST)
        yield f"After burst {number} of {BURST}", resident_mb(product)


def large_then_small(service, product):
    yield "Peak of 10,000 jobs", peak_of_a_large_task(service, product)
    product.seconds_for(40)
    yield "After 40 small tasks", resident_mb(product)


def measure(scenario):
    with deployment() as service, scratch_artifacts() as (artifacts, folder):
        product = Product(service, artifacts, folder)
        product.seconds_for(100)
        baseline = resident_mb(product)
        for when, sizes in (("After 100 tasks", baseline), *scenario(service, product)):
            parts = "  ".join(f"{kind} {size:.0f}" for kind, size in sorted(sizes.items()))
            print(f"{when:<28}{parts}  (MB)  {sizes.total() / baseline.total():.2f}x", flush=True)


if __name__ == "__main__":
    measure(bursts)
    measure(large_then_small)
