"""Matching with slot ads and queue descriptions, and the words in which a misfit is explained."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.support.placing import placed, planned, request_with, settings_with, slot, texts, verdicts
from tests.support.service import clean_environment, run_cli, write_task
from tests.vectors import matching
from worker.cli.match_report import report
from worker.errors import Refuse
from worker.model.jobs import JobSpec, Node, QueueNeeds, Resources
from worker.model.request import GpuRequest, Payload, SiteRequest
from worker.services import Services
from worker.settings import Settings
from worker.sites import matcher
from worker.sites.job_ad import job_ad
from worker.sites.matcher import Offers, groups_of
from worker.sites.profiles import Placer
from worker.sites.slots import UNNAMED, shapes_of

VECTORS = [
    json.loads(line) for line in Path(matching.__file__).with_suffix(".jsonl").read_text().splitlines()
]
A = "T2_XX_A"


def described(queue, element=None, **sites):
    queues = {"q": {"cpu_time": 10**6} | queue}
    return settings_with(elements={"ce.a": {"site": A, "queues": queues, **(element or {})}}, **sites)


def rules(verdict):
    return [reason.rule for reason in verdict.reasons]


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_we_agree_with_dirac(case):
    assert matching.result(case) == case["failed_rules"]


@pytest.mark.parametrize(
    ("jdl", "queue", "failed"),
    [
        ("MinNumberOfProcessors = 1; MaxNumberOfProcessors = 8", {}, []),
        ("NumberOfProcessors = 1; MinNumberOfProcessors = 8", {}, []),
        ('Platform = "EL9"', {"Platform": "Linux_x86_64_glibc-2.34"}, ["platform"]),
        ('Platform = "el9"', {"Platform": "EL9"}, ["platform"]),
        ('Platform = "EL9"; Platforms = {"EL7"}', {"Platform": "EL7"}, ["platform"]),
        ('Platforms = {"EL7"}', {"Platform": "EL9"}, ["platform"]),
        ("", {"JobType": "Merge"}, []),
        ('BannedJobTypes = "Merge"', {"JobType": "User, Merge"}, ["banned_job_type"]),
        ("Site = any", {}, []),
        ("NumberOfProcessors = 4", {"NumberOfProcessors": 8, "RequiredTag": ["4Processors"]}, []),
        ("WholeNode = TRUE", {"NumberOfProcessors": 8, "WholeNode": True}, []),
        ("WholeNode = 1", {"WholeNode": True}, ["tags"]),
        ("Tags = 2GB", {}, ["tags"]),
        ("Tags = 5GB", {"MaxRAM": 4999}, ["tags"]),
        ("CPUTime = 60000", {"CPUTime": None, "maxCPUTime": 100, "SI00": 2500}, []),
        ("CPUTime = 60001", {"CPUTime": None, "maxCPUTime": 100, "SI00": 2500}, ["cpu_time"]),
    ],
)
def test_rules_that_have_no_vector(jdl, queue, failed):
    case = {"jdl": f"Executable = x; {jdl}", "queue": {"Site": "S", "GridCE": "ce", "CPUTime": 86400} | queue}
    assert matching.result(case) == failed


def test_a_computing_element_gives_its_queues_tags_defaults_and_limits():
    element = {
        "tags": ["CVMFS"],
        "processors": 4,
        "max_ram": 8000,
        "running_limits": {"JobType": {"Test": 0}},
    }
    settings = described({"tags": ["SSD"], "max_ram": 6000}, element)
    fitting = verdicts(None, None, settings, needs=QueueNeeds(tags=("CVMFS", "SSD")), cores=4, memory_mb=6000)
    assert fitting[A].queues == ("ce.a/q",)
    assert texts(
        verdicts(None, None, settings, needs=QueueNeeds(job_types=("Test",)), memory_mb=7000)[A]
    ) == [
        "asks for 7000 MB; queue ce.a/q has 6000",
        "the running limit is 0 for JobType Test at ce.a",
    ]


def test_crab_tasks_are_judged_by_queue_descriptions_too():
    request = request_with(payload=Payload(scram_arch="el8_aarch64_gcc12", gpu=GpuRequest()))
    queue = {"max_cpu_time": 600, "si00": 2500, "platforms": ["EL9"], "architectures": ["X86_64"]}
    assert texts(verdicts(None, request, described(queue), runtime_min=601)[A]) == [
        "asks for 601 minutes; queue ce.a/q allows 600",
        "asks for platform EL8; queue ce.a/q has EL9",
        "asks for tag GPU; queue ce.a/q has none",
        "asks for architecture aarch64; queue ce.a/q has X86_64",
    ]


def test_too_much_memory_is_explained_with_the_largest_slot():
    found = verdicts([slot(memory=2500), slot(memory=3000), slot("T2_XX_B", memory=4000)], memory_mb=4000)
    assert texts(found[A]) == ["asks for 4000 MB; the largest slot at T2_XX_A has 3000"]
    assert (found["T2_XX_B"].fits, found["T2_XX_B"].slots) == (True, 1)


def test_every_reason_is_given():
    request = request_with(
        payload=Payload(scram_arch="slc7_aarch64_gcc10", min_microarch="x86-64-v4", gpu=GpuRequest()),
        sites=SiteRequest(blacklist=(A,)),
        extra_jdl=("request_disk = 20 GB", 'requirements = HasTape && OpSys == "LINUX"'),
    )
    assert texts(verdicts([slot()], request, cores=9, memory_mb=16001, runtime_min=2001)[A]) == [
        "asks for operating system version 7; the nearest slot at T2_XX_A has 8,9",
        "it is in the blacklist",
        "asks for 9 cores; the largest slot at T2_XX_A has 8",
        "asks for 16001 MB; the largest slot at T2_XX_A has 16000",
        "asks for architecture aarch64; the nearest slot at T2_XX_A has X86_64",
        "asks for x86-64-v4; the nearest slot at T2_XX_A offers x86-64-v3",
        "asks for 2001 minutes; the nearest slot at T2_XX_A offers 2000 minutes",
        "asks for 20971520 KB of disk; the largest slot at T2_XX_A has 10000000",
        "asks for 1 GPU; the largest slot at T2_XX_A has none",
        "the job requires HasTape, but HasTape is undefined",
    ]


def test_one_slot_must_meet_all_demands():
    found = verdicts([slot(cores=8, memory=4000), slot(cores=1, memory=16000)], cores=2, memory_mb=4100)
    assert texts(found[A]) == ["asks for 4100 MB; the nearest slot at T2_XX_A has 4000"]


def test_a_busy_slot_counts_at_its_full_size():
    busy = slot(Cpus=0, Memory=12, Disk=5, TotalSlotGPUs=2, AvailableGPUs="{}", GPUs_Capability=8.0)
    request = request_with(
        payload=Payload(gpu=GpuRequest(min_capability="7.5")), extra_jdl=("request_gpus = 2",)
    )
    assert verdicts([busy], request, cores=8, memory_mb=16000)[A].slots == 1


def test_gpus_of_different_models_are_told_apart():
    def two_models():
        gpus = {
            "GPUs_GPU_a": '[Id = "a"; Capability = 7.0; GlobalMemoryMb = 32000]',
            "GPUs_GPU_b": '[Id = "b"; Capability = 9.0; GlobalMemoryMb = 8000]',
        }
        return [slot(TotalSlotGPUs=2, GPUs=2, AvailableGPUs="{GPUs_GPU_a, GPUs_GPU_b}", **gpus)]

    def asking(**gpu):
        return verdicts(two_models(), request_with(payload=Payload(gpu=GpuRequest(**gpu))))[A]

    assert asking(min_capability="8.0").fits
    assert asking(memory_mb=16000).fits
    assert texts(asking(min_capability="8.0", memory_mb=16000)) == [
        "asks for a GPU with Capability >= 8.0 && GlobalMemoryMb >= 16000; the nearest slot at T2_XX_A has "
        "Capability 7.0, GlobalMemoryMb 32000 and Capability 9.0, GlobalMemoryMb 8000"
    ]


def test_a_slots_own_condition_is_quoted_with_its_values():
    picky = slot(start='RequestMemory >= Least && (ProjectName =?= "a && b" || false)', Least=4000)
    assert texts(verdicts([picky], request_with(ads={"ProjectName": "c"}))[A]) == [
        "the nearest slot at T2_XX_A requires RequestMemory >= Least, "
        "but the slot's Least is 4000, the job's RequestMemory is 2000",
        'the nearest slot at T2_XX_A requires ProjectName is "a && b" || false, '
        'but the job\'s ProjectName is "c"',
    ]


def test_what_only_the_schedd_will_know_is_not_held_against_a_job():
    assert verdicts([slot(start='x509userproxyvoname =?= "cms" && Owner =!= undefined')])[A].fits
    assert not verdicts([slot(start='CRAB_UserHN == "bob"')])[A].fits


def test_text_means_in_matching_what_it_means_to_a_schedd():
    request = request_with(
        ads={"A": 'é\\t"x'}, extra_jdl=('+B = "é\\t\\"x"', "requirements = A == B && size(A) == 6")
    )
    assert verdicts([slot()], request)[A].fits


def test_references_that_would_never_end_are_refused_or_explained():
    doubling = tuple(f"+A{n} = A{n + 1} + A{n + 1}" for n in range(60))
    with pytest.raises(Refuse, match="refers to others too often"):
        verdicts([slot()], request_with(extra_jdl=(*doubling, "requirements = A0 > 0")))
    circular = request_with(extra_jdl=("+A = B && B", "+B = A && A", "requirements = A"))
    assert rules(verdicts([slot()], circular)[A]) == ["job_requirements"]
    through_the_slot = request_with(extra_jdl=("+ProjectName = TARGET.START && TARGET.START",))
    assert rules(verdicts([slot(start="TARGET.ProjectName")], through_the_slot)[A]) == ["slot_requirements"]


def test_site_lists_hold_on_a_pool_that_knows_nothing_of_them():
    unknown_pool = Settings(collector="collector.invalid")

    def fitting(**lists):
        slots = [slot(site, start="true") for site in (A, "T2_US_C", "T2XXX_A", None)]
        request = request_with(sites=SiteRequest(**lists))
        ad = job_ad(placed(request, unknown_pool).profiles[0].commands, request)
        by_the_ads = {s.get("GLIDEIN_CMSSite", UNNAMED) for s in slots if ad.symmetricMatch(s)}
        assert {site for site, v in verdicts(slots, request, unknown_pool).items() if v.fits} == by_the_ads
        return by_the_ads

    assert fitting(blacklist=("T2_US_*",)) == {A, "T2XXX_A", UNNAMED}
    assert fitting(whitelist=("T2_*",)) == {A, "T2_US_C"}
    assert fitting(whitelist=(A,)) == {A}
    assert fitting(whitelist=("T2.XX*",)) == set()


def test_a_described_queue_stands_in_for_pilots_that_have_yet_to_start():
    settings = described({"max_ram": 8000})
    assert verdicts([slot(memory=3000)], None, settings, memory_mb=4000)[A].queues == ("ce.a/q",)
    assert texts(verdicts([slot(memory=3000)], None, settings, memory_mb=9000)[A]) == [
        "asks for 9000 MB; the largest slot at T2_XX_A has 3000",
        "asks for 9000 MB; queue ce.a/q has 8000",
    ]
    [group] = groups_of(placed(None, settings, memory_mb=4000).profiles, request_with())
    assert matcher.idle([group], Offers(settings, shapes_of([slot(memory=3000)]))) == (
        "No live slot fits job 1. A pilot has yet to start in a queue that does: ce.a/q.\n"
        "  T2_XX_A: asks for 4000 MB; the largest slot at T2_XX_A has 3000"
    )
    assert "are busy" in matcher.idle([group], Offers(settings, shapes_of([slot()])))


def test_slots_that_differ_only_in_use_and_age_are_one_shape():
    ads = [slot(Cpus=n, Memory=n, TotalSlotDisk=1000 + n, GLIDEIN_ToDie=50 - n) for n in range(9)]
    [shape, other] = shapes_of([*ads, slot(start="false")])
    assert (shape.slots, other.slots) == (9, 1)
    assert all(text in shape.ad for text in (" Cpus = 8", " Disk = 1008", "GLIDEIN_ToDie = 50"))


def test_priority_does_not_divide_a_group():
    jobs = [JobSpec(id=str(n)) for n in range(1, 12)]
    nodes = {job.id: Node(asked=Resources(priority=int(job.id) % 3)) for job in jobs}
    profiles = Placer(Services(settings_with(), offline=True), request_with(), ()).place(jobs, nodes).profiles
    assert (len(profiles), [g.job_ids for g in groups_of(profiles, request_with())]) == (3, [list(nodes)])


_STARTS = st.recursive(
    st.sampled_from(
        ["true", "false", "Nothing", "RequestCpus > 1", "TARGET.RequestMemory <= Memory / 2", "1"]
    ),
    lambda inner: st.one_of(
        st.builds("{} && {}".format, inner, inner),
        st.builds("({} || {})".format, inner, inner),
        st.builds("{} || {}".format, inner, inner),
        st.builds("!({})".format, inner),
        st.builds("({}) ? ({}) : {}".format, inner, inner, inner),
        st.builds("({}) =!= ({})".format, inner, inner),
    ),
    max_leaves=6,
)


@hypothesis_settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([2000, 6000]), _STARTS), min_size=1, max_size=8),
    st.integers(1, 3),
    st.sampled_from([1000, 3000]),
)
def test_grouping_counts_what_htcondor_counts_slot_by_slot(kinds, cores, memory_mb):
    slots = [slot(A, *kind) for kind in kinds * 2]
    ad = job_ad(placed(cores=cores, memory_mb=memory_mb).profiles[0].commands, request_with())
    expected = sum(ad.symmetricMatch(one) for one in slots)
    verdict = verdicts(slots, cores=cores, memory_mb=memory_mb)[A]
    assert (verdict.slots, verdict.fits) == (expected, expected > 0)


def test_a_misfit_is_refused_where_the_descriptions_are_complete_and_otherwise_warned(tmp_path):
    file = write_task(tmp_path, jobs=3, JobType={"maxMemoryMB": 4000, "numCores": 2})
    queue = {"max_ram": 3000, "processors": 2}
    reason = "No site fits jobs 1 to 3:\n  T2_XX_A: asks for 4000 MB; queue ce.a/q has 3000"
    with planned(file, described(queue)) as context:
        assert context.record.warnings == (f"Jobs may stay idle. {reason}",)
    with pytest.raises(Refuse, match=reason), planned(file, described(queue, descriptions_complete=True)):
        pass
    with planned(file, settings_with(descriptions_complete=True)) as context:
        assert context.record.warnings == ()


def test_one_misfit_refuses_a_whole_jdl_task(tmp_path):
    (tmp_path / "job.jdl").write_text("Executable = x; Parameters = {1000, 2100, 1000}; MaxRAM = %s;")
    settings = described({}, descriptions_complete=True)
    with pytest.raises(Refuse, match="No site fits job 2:"), planned(tmp_path / "job.jdl", settings):
        pass


def test_lists_that_leave_no_site_refuse_the_task(tmp_path):
    file = write_task(tmp_path, jobs=2, Site={"whitelist": ["T1_XX_Big", A]})
    with pytest.raises(Refuse) as refusal, planned(file, settings_with(banned=[A])):
        pass
    assert str(refusal.value).splitlines() == [
        "No site is left for jobs 1 to 2.",
        "  T1_XX_Big: T1 sites take no PrivateMC jobs",
        "  T2_XX_A: it is in the global blacklist",
    ]


def test_match_needs_no_server_and_no_settings(tmp_path):
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home")
    (tmp_path / "job.jdl").write_text("Executable = x; Parameters = {GPU, FPGA}; Tags = %s;")
    answer = json.loads(run_cli("match", tmp_path / "job.jdl", "--json", env=env, check=2).stdout)
    assert (answer["fits"], answer["live"]) == (False, False)
    fitting = [
        (group["jobs"], [s["site"] for s in group["sites"] if s["fits"]]) for group in answer["groups"]
    ]
    assert fitting == [(["2"], []), (["1"], ["T2_XX_Gpu"])]
    assert not (tmp_path / "home").exists()


def test_match_names_the_best_offer_even_above_the_services_memory_limit(tmp_path):
    found = report(write_task(tmp_path, JobType={"maxMemoryMB": 4000}), Settings(home=str(tmp_path)))
    assert not found.fits
    assert "above the limit of 3000 MB" in found.refusal
    small = next(verdict for verdict in found.outcomes[0].verdicts if verdict.site == "T2_XX_Small")
    assert texts(small) == ["asks for 4000 MB; queue ce.small.test/local has 3000"]
