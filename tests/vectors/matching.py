"""Passes a case of matching.jsonl through the JDL format, placement and the matcher.

DIRAC's precheck and matcher (9.1.22, and older releases where `origin` says so) gave the expected results.
"""

from plugins.formats.jdl.jobs import Job, job_spec
from plugins.formats.jdl.syntax import describe, parse
from plugins.settings import JdlSettings
from worker.errors import Refuse
from worker.model.jobs import Node
from worker.model.request import Submitter, TaskRequest
from worker.services import Services
from worker.settings import Settings
from worker.settings.sites import ComputingElement, Queue, SiteSettings
from worker.sites.matcher import Offers, groups_of
from worker.sites.profiles import Placer


def result(case: dict) -> object:
    settings = _settings(case["queue"], case.get("running_limits", {}))
    try:
        job = job_spec(Job(describe(parse(case["jdl"]))[0], "1"), settings)
    except Refuse as error:
        return {"refused": error.code}
    request = TaskRequest(name="case", user=Submitter(name="tester"))
    groups = [case["owner_group"]] if case.get("owner_group") else []
    placer = Placer(Services(settings, offline=True), request, groups)
    [group] = groups_of(placer.place([job], {"1": Node(asked=job.resources)}).profiles, request)
    verdict = Offers(settings, None).verdict(group, case["queue"]["Site"])
    return list(dict.fromkeys(reason.rule for reason in verdict.reasons))


def _settings(queue: dict, limits: dict) -> Settings:
    name = queue.get("GridCE", "unnamed")
    site_limits = dict(limits.get(queue["Site"], {}))
    element = ComputingElement(
        site=queue["Site"],
        running_limits=site_limits.pop("CEs", {}).get(name, {}),
        queues={
            "queue": Queue(
                cpu_time=queue.get("CPUTime"),
                max_cpu_time=queue.get("maxCPUTime"),
                si00=queue.get("SI00"),
                platforms=_listed(queue.get("Platform")),
                job_types=_listed(queue.get("JobType")),
                tags=_listed(queue.get("Tag")),
                required_tags=_listed(queue.get("RequiredTag")),
                processors=queue.get("NumberOfProcessors"),
                max_ram=queue.get("MaxRAM"),
                whole_node=str(queue.get("WholeNode")).lower() in ("1", "y", "yes", "true"),
                owner_group=queue.get("OwnerGroup"),
            )
        },
    )
    return Settings(
        collector="collector.invalid",
        sites=SiteSettings(elements={name: element}, running_limits={queue["Site"]: site_limits}),
        # To DIRAC, a job that states no memory needs none.
        jdl=JdlSettings(job_types=(), default_memory_mb=1),
    )


def _listed(value) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value or ()
    return tuple(item.strip() for item in items if item.strip())
