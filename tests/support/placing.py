"""Requests, slots and JDL files for the tests of placement and matching."""

from contextlib import contextmanager

import classad2

from worker.model.jobs import JobSpec, Node, Resources
from worker.model.request import Submitter, TaskRequest
from worker.planning import dry_run, read_task, scratch_artifacts
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.sites.matcher import Offers, groups_of
from worker.sites.profiles import Placer
from worker.sites.slots import shapes_of
from worker.stack.slots import START

SITES = ["T1_XX_Big", "T2_XX_A", "T2_XX_B", "T2_US_C", "T3_US_D"]


def settings_with(**sites):
    """A pool of SITES, which no test contacts."""
    return convert({"collector": "collector.invalid", "sites": {"names": SITES, **sites}}, Settings)


def request_with(**fields):
    return TaskRequest(**{"name": "test", "user": Submitter(name="alice"), **fields})


def placed(request=None, settings=None, *, data=None, needs=None, groups=(), **asked):
    """Return the placement of one job."""
    placer = Placer(Services(settings or settings_with(), offline=True), request or request_with(), groups)
    return placer.place([JobSpec(id="1", sites=data, needs=needs)], {"1": Node(asked=Resources(**asked))})


def slot(site="T2_XX_A", cores=8, memory=16000, start=START, **more):
    """An empty partitionable slot with the local pool's policy. `more` are in ClassAd syntax."""
    values = {
        "GLIDEIN_CMSSite": f'"{site}"' if site else None,
        "Arch": '"X86_64"',
        "OpSys": '"LINUX"',
        "OfferedOpSysMajorVers": '"8,9"',
        "OfferedWallTimeMins": 2000,
        "MicroarchLevel": 3,
        "START": start,
        "Requirements": "START && WithinResourceLimits",
        "WithinResourceLimits": "MY.Cpus > 0 && RequestCpus <= MY.Cpus && TARGET.RequestMemory <= MY.Memory",
    }
    for name, size in {"Cpus": cores, "Memory": memory, "Disk": 10**7, "GPUs": 0}.items():
        values |= {name: size, f"TotalSlot{name}": size}
    pairs = (f"{name} = {value}" for name, value in (values | more).items() if value is not None)
    return classad2.ClassAd(f"[{'; '.join(pairs)}]")


def verdicts(slots, request=None, settings=None, **job):
    """Return by site what one job is told. `slots` is None if the collector was not asked."""
    request, settings = request or request_with(), settings or settings_with()
    [group] = groups_of(placed(request, settings, **job).profiles, request)
    offers = Offers(settings, None if slots is None else shapes_of(slots))
    found = {verdict.site: verdict for verdict in offers.verdicts(group)}
    assert offers.fits_somewhere(group) == any(verdict.fits for verdict in found.values())
    return found


def texts(verdict):
    return [reason.text for reason in verdict.reasons]


def read_jdl(folder, text, settings=None, name="job.jdl"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with scratch_artifacts() as (artifacts, _):
        return read_task(folder / name, settings or Settings(), artifacts)


@contextmanager
def planned(file, settings, **options):
    """Yield the context that a dry run of a task file ends with."""
    with scratch_artifacts() as (artifacts, _):
        yield dry_run(read_task(file, settings, artifacts), settings, artifacts, **options)
