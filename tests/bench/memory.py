"""A worker's memory over several bursts, and around one very large task."""

from collections import Counter

from tests.bench.parts import worker_processes
from tests.bench.service import Product, deployment
from tests.bench.splitting_dataset import write_dataset
from tests.bench.table import row
from tests.support.waiting import eventually
from worker.model.states import Status
from worker.planning import scratch_artifacts
from worker.store import keys

BURST = 1000
BURSTS = 3


def resident_mb(product):
    """By kind of process, without the pages of files, which the kernel drops when it likes."""
    sizes = Counter()
    for kind, process in worker_processes(product.worker):
        memory = process.memory_info()
        size = (memory.rss - memory.shared) / 2**20
        sizes[kind] = max(sizes[kind], size) if kind == "helpers" else sizes[kind] + size
    return sizes


def whole_worker(product):
    """Helpers come and go with the load, so the measure of growth counts only the largest."""
    processes = list(worker_processes(product.worker))
    size = sum(process.memory_full_info().pss for _, process in processes) / 2**20
    helpers = sum(kind == "helpers" for kind, _ in processes)
    return f"The whole worker then takes {size:.0f} MB, with {helpers} helpers."


def peak_of_a_large_task(service, product):
    folder = service.folder / "large"
    write_dataset(folder, 10_000)
    data = {"splitting": "LumiBased", "unitsPerJob": 93, "totalUnits": -1, "ignoreLocality": True}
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


def bursts_that_end(service, product):
    """As on any day but the first, no more tasks are live after a burst than before it."""
    services, store, stored = service.services, service.store, []
    for number in range(1, BURSTS + 1):
        product.seconds_for(BURST)
        for name in store.names(status="SUBMITTED"):
            services.commands.kill(name)
        eventually(lambda: not store.names(status="SUBMITTED", limit=1), timeout=900)
        stored.append(services.redis.info("memory")["used_memory"])
        yield f"After burst {number}, killed", resident_mb(product)
    jobs = services.redis.memory_usage(keys.jobs(store.names(limit=1)[0], 0), samples=0)
    each = (stored[-1] - stored[0]) / BURST / (BURSTS - 1) - jobs
    print(f"Redis keeps {each / 1000:.1f} kB for an ended task, apart from its jobs.")


def large_then_small(service, product):
    yield "Peak of 10,000 jobs", peak_of_a_large_task(service, product)
    product.seconds_for(40)
    yield "After 40 small tasks", resident_mb(product)


def measure(scenario, settings=None):
    with deployment(settings) as service, scratch_artifacts() as (artifacts, folder):
        product = Product(service, artifacts, folder)
        product.seconds_for(100)
        baseline = resident_mb(product)
        measured = [("After 100 tasks", baseline), *scenario(service, product)]
        whole = whole_worker(product)
    for when, sizes in measured:
        parts = "  ".join(f"{kind} {size:.1f}" for kind, size in sorted(sizes.items()))
        print(f"{when:<28}{parts}  (MB)  {sizes.total() / baseline.total():.2f}x", flush=True)
    print(whole)
    return [sizes for _, sizes in measured]


def main():
    _, first, *_, last = measure(bursts)
    without_main = [sizes.total() - sizes["main"] for sizes in (last, first)]
    row("Third burst / first, but for the main process", *without_main, "MB")
    each_kb = (last["main"] - first["main"]) * 1024 / BURST / (BURSTS - 1)
    print(f"The main process keeps {each_kb:.1f} KB a task, while Celery's timers of time limits last.")
    _, first, *_, last = measure(bursts_that_end, {"engine": {"step_time_limit_s": 10}})
    row("Third burst / first, killed, with timers of 10 s", last.total(), first.total(), "MB")
    measure(large_then_small)


if __name__ == "__main__":
    main()
