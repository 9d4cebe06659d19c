"""The ads that decide where a job runs."""

import pytest

from tests.support.placing import SITES, placed, request_with, settings_with
from worker.condor.writer import Expr, describe
from worker.errors import Refuse
from worker.model.jobs import JobSpec, Node, QueueNeeds, Resources
from worker.model.request import DataRequest, GpuRequest, Payload, SiteRequest, Submitter
from worker.services import Services
from worker.settings import Settings
from worker.sites.profiles import Placer
from worker.sites.site_lists import check_site_lists


def commands(*arguments, **options):
    return placed(*arguments, **options).profiles[0].commands


def sites(request=None, settings=None, **options):
    return commands(request, settings, **options)["MY.DESIRED_SITES"].split(",")


def with_lists(whitelist=(), blacklist=(), **fields):
    return request_with(sites=SiteRequest(whitelist=tuple(whitelist), blacklist=tuple(blacklist)), **fields)


@pytest.mark.parametrize(
    ("scram_arch", "expected"),
    [
        ("slc5_ia32_gcc434", ("rhel6", "X86_64", "LINUX", "5,6", "INTEL,X86_64")),
        ("slc6_amd64_gcc700", ("rhel6", "X86_64", "LINUX", "6", "X86_64")),
        ("slc7_aarch64_gcc820", ("rhel7", "aarch64", "LINUX", "7", "aarch64")),
        ("alma8_ppc64le_gcc11", ("rhel8", "ppc64le", "LINUX", "8", "ppc64le")),
        ("cs9_amd64_gcc12_lto", ("rhel9", "X86_64", "LINUX", "9", "X86_64")),
        (" EL8_AMD64_gcc12", ("rhel8", "X86_64", "LINUX", "8", "X86_64")),
    ],
)
def test_platform_ads_come_from_the_table(scram_arch, expected):
    found = commands(request_with(payload=Payload(scram_arch=scram_arch)))
    names = ("REQUIRED_OS", "REQUIRED_ARCH", "DESIRED_OpSyses", "DESIRED_OpSysMajorVers", "DESIRED_Archs")
    assert tuple(found[f"MY.{name}"] for name in names) == expected


@pytest.mark.parametrize("scram_arch", ["el10_amd64_gcc14", "el9_riscv64_gcc14", "el9", "_"])
def test_an_unknown_platform_is_refused_with_the_known_ones(scram_arch):
    with pytest.raises(Refuse, match=r"alma8, cc8, .*slc7, and known architectures aarch64, amd64"):
        placed(request_with(payload=Payload(scram_arch=scram_arch)))


def test_a_site_extends_the_platform_table():
    settings = settings_with(
        operating_systems={"el10": {"required_os": "rhel10", "major_versions": [10]}},
        architectures={"riscv64": {"required_arch": "riscv64"}},
    )
    found = commands(request_with(payload=Payload(scram_arch="el10_riscv64_gcc14")), settings)
    assert (found["MY.REQUIRED_OS"], found["MY.DESIRED_Archs"]) == ("rhel10", "riscv64")


@pytest.mark.parametrize(("name", "level"), [("x86-64-v3", 3), ("any", 0), (None, 2), ("zen4", 0)])
def test_microarchitecture(name, level):
    placement = placed(request_with(payload=Payload(min_microarch=name)))
    assert placement.profiles[0].commands["MY.REQUIRED_MINIMUM_MICROARCH"] == level
    assert bool(placement.warnings) == (name == "zen4")


def test_gpu_requests_are_written_unquoted_in_both_forms():
    gpu = GpuRequest(memory_mb=8000, max_capability="9", runtime="12.10.1")
    lines = describe(commands(request_with(payload=Payload(gpu=gpu)))).splitlines()
    assert [line for line in lines if "gpu" in line.lower()] == [
        "MY.RequiresGPU = 1",
        "request_gpus = 1",
        "MY.DESIRED_GPUMemoryMB = 8000",
        "gpus_minimum_memory = 8000",
        "MY.DESIRED_GPUMinimumCapability = 0.0",
        "gpus_minimum_capability = 0.0",
        "MY.DESIRED_GPUMaximumCapability = 9.0",
        "gpus_maximum_capability = 9.0",
        "MY.DESIRED_GPURuntime = 12.10",
        "gpus_minimum_runtime = 12.10",
    ]


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (GpuRequest(runtime="12\nexecutable = x"), "GPURuntime must be a version"),
        (GpuRequest(min_capability="8.0", max_capability="7.5"), "8.0 is above GPUMaximumCapability 7.5"),
        (GpuRequest(memory_mb=-1), "GPUMemoryMB cannot be negative"),
    ],
)
def test_bad_gpu_requests(gpu, message):
    with pytest.raises(Refuse, match=message):
        placed(request_with(payload=Payload(gpu=gpu)))


@pytest.mark.parametrize(
    ("user", "groups", "expected"),
    [("alice", (), "highprio"), ("bob.b", ("/cms", "/cms/top"), "top"), ("carol", ("/cms",), "analysis")],
)
def test_accounting_groups(user, groups, expected):
    settings = settings_with(accounting_groups={"highprio": ["alice"], "top": ["/cms/top", "alice"]})
    found = commands(request_with(user=Submitter(name=user)), settings, groups=groups)
    assert (found["accounting_group"], found["accounting_group_user"]) == (expected, user.replace(".", "_"))
    assert found.get("MY.CMSGroups") == (",".join(groups) or None)


def test_sites_follow_the_data():
    found = commands(with_lists(blacklist=["T2_US_*"]), data=("T2_XX_B", "T2_US_C", "T1_XX_Big"))
    assert found["MY.DESIRED_SITES"] == "T1_XX_Big,T2_XX_B"
    assert found["MY.DESIRED_CMSDataLocations"] == "T1_XX_Big,T2_US_C,T2_XX_B"
    assert sites(request_with(data=DataRequest(ignore_locality=True)), data=("T2_XX_B",)) == sorted(SITES)


def test_private_mc_keeps_off_tier_1():
    assert sites(request_with(payload=Payload(job_type="PrivateMC"))) == sorted(SITES[1:])


def test_global_blacklist_beats_whitelist_beats_blacklist_with_a_warning_for_each():
    placement = placed(with_lists(["T2_*"], ["*_US_*"]), settings_with(banned=["T2_XX_A"]))
    assert placement.profiles[0].commands["MY.DESIRED_SITES"] == "T2_US_C,T2_XX_B"
    first, second = placement.warnings
    assert "global blacklist, which wins: T2_XX_A." in first
    assert "whitelist, which wins: T2_US_C." in second


def test_the_global_blacklist_can_be_ignored():
    settings = settings_with(banned=["T2_XX_A"], run_everywhere_activities=["hctest"])
    assert "T2_XX_A" not in sites(None, settings)
    assert "T2_XX_A" in sites(request_with(sites=SiteRequest(ignore_global_blacklist=True)), settings)
    assert sites(with_lists(["T2_XX_A"], activity="hctest"), settings, data=("T2_XX_B",)) == ["T2_XX_A"]


def test_gpu_jobs_keep_to_the_gpu_sites():
    settings = settings_with(gpu_sites=["T2_US_C"])
    assert sites(request_with(payload=Payload(gpu=GpuRequest())), settings) == ["T2_US_C"]
    assert sites(None, settings) == sorted(SITES)


def test_a_later_round_brings_its_own_lists_and_avoids_a_site_while_another_is_left():
    request = with_lists(["T2_XX_*"])
    assert sites(request, whitelist=("T3_*",)) == ["T3_US_D"]
    assert sites(request, whitelist=(), blacklist=("T2_*",)) == ["T1_XX_Big", "T3_US_D"]
    assert sites(request, avoid=("T2_XX_A",)) == ["T2_XX_B"]
    assert sites(request, avoid=("T2_XX_A", "T2_XX_B")) == ["T2_XX_A", "T2_XX_B"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("T2_XX_Z9", "T2_XX_Z9 in the site blacklist is not a known site"),
        ("T2_DE_*", r"matches no known site\. Known sites: T1_XX_Big"),
        ("t2_us_*", "Letter case matters: did you mean T2_US_C"),
        ("T1_XX_Bigg", "Did you mean T1_XX_Big"),
        ("T2_XX_A,T2_XX_B", "one name per entry"),
        ('x") || true || ("', "is not a site name"),
        ("T2_XX_[AB]", "is not a site name"),
    ],
)
def test_unknown_sites_are_refused(entry, message):
    with pytest.raises(Refuse, match=message):
        check_site_lists(Services(settings_with(), offline=True), None, [entry])


def test_a_dry_run_without_settings_assumes_the_local_pool_but_refuses_no_name():
    assert sites(with_lists(blacklist=["T2_US_*", "T1_*"]), Settings()) == [
        "T2_XX_Gpu",
        "T2_XX_Small",
        "T3_XX_Local",
    ]
    placement = placed(with_lists(["T2_CH_CERN"]), Settings())
    assert placement.profiles[0].commands["MY.DESIRED_SITES"] == "T2_CH_CERN"
    assert "The local pool has no site T2_CH_CERN" in placement.warnings[0]


def test_a_users_requirements_are_added_to_ours_and_other_commands_replace_ours():
    request = request_with(
        payload=Payload(scram_arch="el9_amd64_gcc12", gpu=GpuRequest()),
        extra_jdl=("Requirements = A || B", "request_GPUs = 2"),
    )
    found = commands(request)
    assert found["requirements"].text.startswith("(stringListMember(TARGET.Arch, MY.DESIRED_Archs)) && ")
    assert found["requirements"].text.endswith(" && (A || B)")
    assert found["request_gpus"] == Expr("2")


def test_a_site_whose_queues_are_all_closed_is_left_out_if_the_descriptions_are_complete():
    described = {
        "elements": {
            "ce.a": {"site": "T2_XX_A", "queues": {"q": {"cpu_time": 10**6, "owner_group": "prod"}}},
            "ce.b": {"site": "T2_XX_B", "queues": {"q": {"cpu_time": 10**6}}},
        },
        "running_limits": {"T2_XX_B": {"JobType": {"Test": 0}}},
    }
    complete = settings_with(descriptions_complete=True, **described)
    job = {"needs": QueueNeeds(job_types=("Test",)), "whitelist": ("T2_*",)}
    assert sites(None, complete, **job) == ["T2_US_C"]
    assert sites(None, complete, groups=("prod",), **job) == ["T2_US_C", "T2_XX_A"]
    assert len(sites(None, settings_with(**described), **job)) == 3


def test_jobs_with_identical_requirements_share_a_profile():
    jobs = [JobSpec(id=str(n), sites=(SITES[n % 2],)) for n in range(1, 10_001)]
    nodes = {job.id: Node(asked=Resources(memory_mb=3000 if job.id == "7" else 2000)) for job in jobs}
    profiles = Placer(Services(settings_with(), offline=True), request_with(), ()).place(jobs, nodes).profiles
    found = [(len(p.job_ids), p.commands["MY.DESIRED_SITES"], p.commands["request_memory"]) for p in profiles]
    assert found == [(4999, "T2_XX_A", 2000), (5000, "T1_XX_Big", 2000), (1, "T2_XX_A", 3000)]
