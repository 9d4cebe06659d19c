"""Discovery through a real Rucio, and the stand-ins for DBS and CRIC."""

import re

import pytest

from plugins.data.dbs_client import dbs_instance
from plugins.settings import DataSettings
from tests.support.cms_services import Block, File, Reply, register
from tests.support.rucio.tenant import Tenant
from worker.errors import Refuse
from worker.model.dataset import DataFile
from worker.settings.loading import merge

MINI, RAW, USER = "/Muon/Run2024A-v1/MINIAOD", "/Muon/Run2024A-v1/RAW", "/Muon/alice-skim-0a1b/USER"
ONE, TWO, TAPE = "T1_XX_One_Disk", "T2_XX_Two", "T1_XX_One_Tape"
WHOLE, PART = "AVAILABLE", "UNAVAILABLE"


@pytest.fixture(scope="module")
def rucio_with(rucio_root):
    """Returns a Tenant that has these blocks. Discovery only reads, so tests share one where they can."""
    tenants = {}

    def tenant(blocks):
        if repr(blocks) not in tenants:
            register(blocks, tenants.setdefault(repr(blocks), Tenant(rucio_root)))
        return tenants[repr(blocks)]

    return tenant


@pytest.fixture
def look_up(task, cms, rucio_with):
    first = [File("/a", {1: [1, 2, 4], 2: [1]}, parents=("/p2", "/p1")), File("/bad", {1: [3]}, valid=False)]
    cms.blocks = [
        Block(f"{MINI}#1", first, {ONE: WHOLE, TAPE: WHOLE, TWO: PART}),
        Block(f"{MINI}#2", [File("/b", {2: [2, 3]}, 50)], {TWO: WHOLE}),
    ]

    def run(settings=None, **fields):
        fields = {"dataset": MINI, "splitting": "LumiBased", "units_per_job": 10, **fields}
        rucio = rucio_with(cms.blocks)
        fields["dataset"] = fields["dataset"].replace("cms:", f"{rucio.scope}:")
        return task(settings=merge(cms.settings(rucio), settings or {}), **fields)

    return run


def names(task):
    return sorted(name for job in task.jobs for name in job.files)


def skipped(task):
    return {file.lfn: file.lumis for file in task.dataset.files if file.sites == ()}


def test_a_dataset_has_its_valid_files_with_lumis_and_the_sites_of_complete_disk_copies(look_up):
    task = look_up()
    lumis = {1: [(1, 2), (4, 4)], 2: [(1, 1)]}
    assert task.dataset.files[0] == DataFile(
        lfn="/a", block=f"{MINI}#1", events=100, size=100_000, sites=("T1_XX_One",), lumis=lumis
    )
    assert [(job.files, job.sites, job.lumis) for job in task.jobs] == [
        (("/b",), ("T2_XX_Two", "T3_XX_Near"), {2: [(2, 3)]}),
        (("/a",), ("T1_XX_One",), lumis),
    ]
    assert task.warnings == "Skipped 1 file(s) marked invalid in DBS: /bad."


def test_lumis_are_fetched_only_when_needed_and_within_the_limit(look_up, cms):
    small = {"data": {"max_block_lumis": 4}}
    assert names(look_up(small, splitting="FileBased")) == ["/a", "/b"]
    assert not any("filelumis" in call or "fileparents" in call for call in cms.calls)
    assert names(look_up(splitting="FileBased", run_ranges=((1, 1),))) == ["/a"]
    with pytest.raises(Refuse, match="#1 has 5 lumis; the limit is 4"):
        look_up(small)


def test_chosen_blocks_and_files(look_up, cms):
    assert names(look_up(blocks=(f"{MINI}#2",))) == ["/b"]
    assert not any("#1" in call for call in cms.calls)
    assert names(look_up(user_files=("/a",))) == ["/a"]


def test_an_invalid_dataset_needs_permission(look_up, cms):
    for block in cms.blocks:
        block.access = "DEPRECATED"
    with pytest.raises(Refuse, match=r"DEPRECATED, not VALID.*allowNonValidInputDataset"):
        look_up()
    task = look_up(allow_invalid=True)
    assert names(task) == ["/a", "/b"]
    assert "is DEPRECATED" in task.warnings


def test_parents(look_up):
    with pytest.raises(Refuse, match=r"without parents.*: /b.*partialDataset"):
        look_up(use_parent=True)
    assert look_up(use_parent=True, user_files=("/a",), lumi_mask={2: [(1, 3)]}).jobs[0].lumis == {
        2: [(1, 1)]
    }
    task = look_up(use_parent=True, partial_dataset=True)
    assert skipped(task) == {"/b": {2: [(2, 3)]}}
    assert [(job.files, job.parents) for job in task.jobs] == [(("/a",), ("/p1", "/p2"))]
    assert "without parents, which Data.useParent asks for: /b" in task.warnings


def test_a_secondary_dataset_is_matched_by_lumi(look_up, cms):
    raws = [File("/r1", {1: [1, 2]}), File("/r2", {1: [3]}), File("/r3", {1: [4], 2: [1]})]
    cms.blocks += [
        Block(f"{RAW}#1", [*raws, File("/r4", {1: [1]}, valid=False)], {TWO: WHOLE}),
        Block(f"{RAW}#unneeded", [File("/r5", {9: [1]})], {TAPE: WHOLE}),
    ]
    task = look_up(secondary_dataset=RAW, splitting="FileBased", partial_dataset=True)
    assert [(job.files, job.parents) for job in task.jobs] == [(("/a",), ("/r1", "/r3"))]
    assert f"whose lumis are not on disk in {RAW}: /b" in task.warnings
    cms.blocks[2].replicas = {TAPE: WHOLE}
    with pytest.raises(Refuse, match=f"{RAW} are complete only on tape"):
        look_up(secondary_dataset=RAW)


def test_data_on_tape_is_refused_unless_a_part_will_do(look_up, cms):
    cms.blocks[1].replicas = {TAPE: WHOLE}
    with pytest.raises(Refuse, match=f"1 of 2 block.*only on tape, at {TAPE}: {MINI}#2.*partialDataset"):
        look_up()
    task = look_up(partial_dataset=True)
    assert names(task) == ["/a"]
    assert f"can run nowhere (no site has a complete copy): {MINI}#2" in task.warnings
    task.end("1")
    assert task.report().missing == {2: [(2, 3)]}

    cms.blocks[1].replicas[TWO] = PART
    task = look_up(partial_dataset=True)
    assert names(task) == ["/a", "/b"]
    assert "only partly on disk" in task.warnings

    for block in cms.blocks:
        block.replicas = {TAPE: WHOLE}
    with pytest.raises(Refuse, match=r"2 of 2 block.*only on tape.*Rucio rule\.$"):
        look_up(partial_dataset=True)


@pytest.mark.parametrize(
    ("replicas", "why"),
    [
        ({}, "no site has a complete copy"),
        ({TWO: PART}, "no site has a complete copy"),
        ({TWO: PART, TAPE: PART}, f"still on their way to {TWO}"),
        ({TAPE: PART}, "no site has a complete copy"),
        ({f"{TWO}_Temp": WHOLE}, "no site has a complete copy"),
        ({"T3_CH_CERN_OpenData": WHOLE}, "Jobs cannot read from T3_CH_CERN_OpenData"),
        ({"T3_XX_Lone": WHOLE}, "No processing site reads from T3_XX_Lone"),
    ],
)
def test_a_block_without_a_site_is_named(look_up, cms, replicas, why):
    cms.blocks[1].replicas = replicas
    with pytest.raises(Refuse, match=f"{MINI}#2.*partialDataset") as refusal:
        look_up()
    assert why in str(refusal.value)
    task = look_up(partial_dataset=True)
    assert names(task) == ["/a"]
    assert why in task.warnings
    assert f"{MINI}#2" in task.warnings
    with pytest.raises(Refuse, match=f"no jobs.*{why}"):
        look_up(blocks=("2",))


def test_neither_a_block_on_its_way_nor_a_temporary_copy_is_ever_read(look_up, cms):
    for replicas in ({TWO: PART, TAPE: PART}, {f"{TWO}_Temp": WHOLE}):
        cms.blocks[1].replicas = replicas
        assert names(look_up(partial_dataset=True, ignore_locality=True)) == ["/a"]
    cms.blocks[1].replicas[TAPE] = WHOLE
    with pytest.raises(Refuse, match="complete only on tape"):
        look_up()


def test_a_container_runs_on_the_blocks_that_are_on_disk(look_up, cms):
    container = {"dataset": f"cms:{MINI}", "splitting": "FileBased"}
    cms.blocks[0].replicas = {TAPE: WHOLE, TWO: PART}
    with pytest.raises(Refuse, match=r"1 of 2 block.*only on tape.*partialDataset"):
        look_up(**container)
    cms.blocks[0].replicas = {TAPE: WHOLE}
    task = look_up(**container, partial_dataset=True)
    assert (names(task), list(skipped(task))) == (["/b"], ["/a", "/bad"])
    cms.blocks[1].replicas = {TAPE: WHOLE}
    with pytest.raises(Refuse, match="complete only on tape"):
        look_up(**container)


def test_named_files_of_a_dataset_run_where_their_blocks_are(look_up, cms):
    cms.blocks[0].files.append(File("/store/c.root", {3: [1]}))
    cms.blocks[1].replicas = {TAPE: WHOLE}
    task = look_up(user_files=("/store/c.root\n", "/b"), blocks=(f"{MINI}#1",), splitting="FileBased")
    assert [(job.files, job.sites) for job in task.jobs] == [(("/store/c.root",), ("T1_XX_One",))]
    assert "Skipped 1 file(s) of Data.userInputFiles outside Data.inputBlocks: /b" in task.warnings
    for prefix in ("root://xrootd.example.org/", "file:/eos/cms"):
        with pytest.raises(Refuse, match=r"Write them as the input does, like /store/c\.root"):
            look_up(user_files=(f"{prefix}/store/c.root",))


def test_the_global_blacklist_and_ignore_locality(look_up, cms):
    cms.banned = ["T1_XX_One"]
    cms.blocks[1].replicas = {"T3_XX_Lone": WHOLE}
    with pytest.raises(Refuse, match="T1_XX_One: it is in the global blacklist"):
        look_up()
    assert names(look_up(ignore_locality=True)) == ["/a", "/b"]


def test_a_user_dataset_is_where_it_was_made(look_up, cms):
    cms.blocks = [
        Block(f"{USER}#{n}", [File(f"/u{n}", {1: [n]})], origin=origin, instance="phys03")
        for n, origin in enumerate((ONE, "UNKNOWN", None, "T3_CH_CERNBOX"))
    ]
    with pytest.raises(Refuse, match="usually in phys03"):
        look_up(dataset=USER)
    task = look_up({"data": {"rucio_url": None}}, dataset=USER, dbs_url="Phys03", partial_dataset=True)
    assert [(job.files, job.sites) for job in task.jobs] == [(("/u0",), ("T1_XX_One",))]
    assert "cannot read from T3_CH_CERNBOX" in task.warnings


def test_a_task_chooses_among_the_allowed_instances_and_never_a_host(look_up, cms):
    other_name = cms.url.replace("127.0.0.1", "localhost")
    assert names(look_up(dbs_url=f"{other_name}/dbs/prod/global/DBSReader/")) == ["/a", "/b"]
    assert cms.hosts == {cms.url.removeprefix("https://")}
    cms.calls.clear()
    for url in (f"{cms.url}/private", f"{cms.url}/dbs/prod/global/DBSReader/../../x", "phys01"):
        with pytest.raises(Refuse, match="is not one of global, phys03"):
            look_up(dbs_url=url)
    assert not any("dbs" in call or "private" in call for call in cms.calls)


@pytest.mark.parametrize("reader", ["/dbs/prod/{}/DBSReader", "/our-copy-of-{}/"])
@pytest.mark.parametrize(
    "spelling",
    [
        "https://cmsweb.cern.ch/dbs/prod/{}/DBSReader",
        "https://cmsweb.cern.ch/dbs/prod/{}/DBSReader/",
        "https://cmsweb-prod.cern.ch:8443/dbs/prod/{}/DBSReader/",
        "prod/{}",
    ],
)
def test_cmswebs_address_names_an_instance_wherever_our_reader_is(reader, spelling):
    instances = {name: f"https://dbs.example.org{reader.format(name)}" for name in ("global", "phys03")}
    for name in instances:
        assert dbs_instance(spelling.format(name), DataSettings(dbs_instances=instances)) == name


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("/Muon/Run2024A-v1/miniaod", f"Did you mean {MINI}?"),
        ("Muon/Run2024A-v1/MiniAOD/", f"Did you mean {MINI}?"),
        (f"dataset={MINI}", f"Did you mean {MINI}?"),
        ("'//Muon/Run2024A-v1 /MINIAOD',", f"Did you mean {MINI}?"),
        (f"{MINI}#1", f"Did you mean {MINI}? Blocks go in Data.inputBlocks."),
        ("/Muon/Run2024a-v2/MINIAOD", f"is not in the DBS instance global. Did you mean {MINI}?"),
        ("/Muon/Elsewhere/MINIAOD", "is not in the DBS instance global."),
        ("root://host//store/data/a.root", "Files go in Data.userInputFiles."),
        ("/Muon/*/MINIAOD", "without wildcards."),
        ("/Muon/MINIAOD", "One looks like /Muon0/Run2024C-v1/MINIAOD."),
        ("/Muon/2024A-v1/MINIAOD", "One looks like /Muon0/Run2024C-v1/MINIAOD."),  # only DBS objects
    ],
)
def test_a_wrong_name_is_refused_with_the_likely_spelling(look_up, name, advice):
    for field in ("dataset", "secondary_dataset"):
        with pytest.raises(Refuse, match=rf"^Data\.\w+Dataset [^{{]*{re.escape(advice)}$"):
            look_up(**{field: name})


def test_a_refusal_does_not_depend_on_the_search_for_a_likely_name(look_up, cms):
    cms.faults["datasets"] = [Reply(b"[]"), Reply(status=500)]
    with pytest.raises(Refuse, match=r"is not in the DBS instance global\.$"):
        look_up()


def test_a_rucio_container_gives_files_at_any_depth(look_up, cms, rucio_with):
    rucio = rucio_with(cms.blocks)
    rucio.add_container("/Mine/all", [MINI], scope=f"user.{rucio.user}")
    by_file = {"splitting": "FileBased"}
    task = look_up({"data": {"dbs_instances": {}}}, dataset=f"user.{rucio.user}:/Mine/all", **by_file)
    assert [(job.files, job.sites[0]) for job in task.jobs] == [
        (("/b",), "T2_XX_Two"),
        (("/a", "/bad"), "T1_XX_One"),
    ]
    assert [file.size for file in task.dataset.files] == [1000] * 3
    assert names(look_up(dataset=f"cms:{MINI}#2", **by_file)) == ["/b"]
    assert names(look_up(dataset=f"cms:{MINI}", blocks=("1",), user_files=("/a",), **by_file)) == ["/a"]
    assert not any("DBSReader" in call for call in cms.calls)
    rucio.add_container("/Mine/empty")
    for name in ("/Mine/empty", "/a"):
        with pytest.raises(Refuse, match=f"Rucio lists no files in {rucio.scope}:{name}"):
            look_up(dataset=f"cms:{name}", **by_file)


def test_a_container_loses_no_file_to_a_second_block_or_to_a_namesake(task, cms, rucio):
    other = Tenant(rucio.root)
    rucio.add_block(f"{MINI}#1", {TWO: ["/a"]})
    rucio.add_block(f"{MINI}#2", {TAPE: ["/a", "/b"]})
    other.add_block(f"{MINI}#1", {ONE: ["/c"]})
    rucio.add_container("/All", [MINI])
    rucio.call("POST", f"dids/{rucio.scope}/%2FAll/dids", {"dids": [{"scope": other.scope, "name": MINI}]})
    fields = {"dataset": f"{rucio.scope}:/All", "splitting": "FileBased", "units_per_job": 9}
    assert names(task(settings=cms.settings(rucio), **fields, user_files=("/a", "/c"))) == ["/a", "/c"]
    assert names(task(settings=cms.settings(rucio), **fields, partial_dataset=True)) == ["/a", "/b", "/c"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"dataset": "/No/Such/AOD"}, "is not in the DBS instance global"),
        ({"dbs_url": "phys03"}, "usually in global: remove Data.inputDBS"),
        ({"dataset": "cms:../../auth"}, "is not a dataset's name"),
        ({"dataset": "cms:/No/Such"}, r"Rucio does not know cms\w+:/No/Such"),
        ({"dataset": f"cms:{MINI}"}, "FileBased"),
        ({"dataset": f"cms:{MINI}", "use_parent": True}, "useParent cannot be used with a Rucio container"),
        ({"secondary_dataset": "/No/Such/RAW"}, "secondaryInputDataset /No/Such/RAW is not in"),
        ({"blocks": (f"{RAW}#1",)}, "inputBlocks names blocks that the input does not have"),
        ({"user_files": ("/a", "/z")}, "does not have: /z"),
        ({"user_files": ("/bad",)}, "no jobs.*marked invalid"),
    ],
)
def test_a_refusal_gives_its_reason(look_up, fields, reason):
    with pytest.raises(Refuse, match=reason):
        look_up(**fields)


def test_a_dataset_without_files_is_refused(look_up, cms):
    cms.faults["blocks"] = [Reply(b"[]")]
    with pytest.raises(Refuse, match="DBS lists no files"):
        look_up()


def with_four_secondary_files(cms):
    raws = [File(f"/r{n}", {1: [n]}) for n in range(1, 5)]
    cms.blocks = [
        Block(f"{MINI}#1", [File("/a", {1: [1, 2, 3, 4]}, 400)], {TWO: WHOLE}),
        Block(f"{RAW}#1", raws, {TWO: WHOLE}),
    ]


@pytest.mark.parametrize(
    ("fields", "parents"),
    [
        ({"units_per_job": 1}, ["/r1", "/r2", "/r3", "/r4"]),
        ({"units_per_job": 2, "total_units": 3}, ["/r1 /r2", "/r3"]),
        ({"splitting": "EventAwareLumiBased", "units_per_job": 300}, ["/r1 /r2 /r3", "/r4"]),
        ({"splitting": "FileBased"}, ["/r1 /r2 /r3 /r4"]),
        ({"splitting": "FileBased", "lumi_mask": {1: [(2, 3)]}, "user_files": ("/a",)}, ["/r2 /r3"]),
        ({"splitting": "Automatic", "units_per_job": 200, "lumi_mask": {1: [(4, 4)]}}, ["/r4"]),
    ],
)
def test_a_job_gets_the_secondary_files_of_its_own_lumis(look_up, cms, fields, parents):
    with_four_secondary_files(cms)
    assert [" ".join(job.parents) for job in look_up(secondary_dataset=RAW, **fields).jobs] == parents


def test_every_selected_lumi_needs_a_secondary_file(look_up, cms):
    with_four_secondary_files(cms)
    cms.blocks[0].files.append(File("/b", {1: [4, 5]}))
    with pytest.raises(Refuse, match=f"whose lumis are not on disk in {RAW}: /b.*partialDataset"):
        look_up(secondary_dataset=RAW)
    assert names(look_up(secondary_dataset=RAW, lumi_mask={1: [(1, 4)]})) == ["/a", "/b"]
    task = look_up(secondary_dataset=RAW, partial_dataset=True)
    assert (names(task), skipped(task)) == (["/a"], {"/b": {1: [(4, 5)]}})


def test_an_invalid_file_that_the_user_names_is_missing(look_up):
    with pytest.raises(Refuse, match=r"marked invalid in DBS: /bad.*partialDataset"):
        look_up(user_files=("/a", "/bad"))
    task = look_up(user_files=("/a", "/bad"), partial_dataset=True)
    assert (names(task), skipped(task)) == (["/a"], {"/bad": {1: [(3, 3)]}})
