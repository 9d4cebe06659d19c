"""A selection is never widened or guessed at, and an input is selected once, however it is named."""

import json
import os
import re

import pytest

from tests.support.cmsenv import write_files
from tests.support.task_files import read, read_with_paths, write_config
from worker.errors import Refuse
from worker.model.jobs import Plan
from worker.planning import dry_run, scratch_artifacts
from worker.reading import convert
from worker.settings import Settings

REAL_POOL = {"collector": "127.0.0.1:1"}
CATALOG = [
    {"lfn": f"/store/{n}.root", "block": block, "events": 5, "lumis": {"1": [n]}}
    for n, block in enumerate(["/A#1", "/A#2", "/B#2", ""], 1)
]


def planned(path, overrides=None, **settings):
    """Return each job's files, and the warnings."""
    settings = convert(settings, Settings)
    with scratch_artifacts() as (artifacts, _):
        request, _ = read_with_paths(path, settings, artifacts, overrides=overrides)
        record = dry_run(request, settings, artifacts, before="DagmanCreator").record
        jobs = artifacts.load(record.rounds[0].plan, Plan).jobs
    return [list(job.files) for job in jobs], "\n".join(record.warnings)


@pytest.fixture
def plan(tmp_path):
    """Plans one job over all that the keys of [Data] select. A `catalog` is given by its content."""

    def run(overrides=None, settings=None, sandbox=(), **data):
        if isinstance(listed := data.get("catalog"), list | bytes):
            write_files(tmp_path, {"c.json": listed if isinstance(listed, bytes) else json.dumps(listed)})
            data["catalog"] = "c.json"
        table = {
            "JobType": {"scriptExe": "job.sh", "inputFiles": sandbox},
            "Data": {"splitting": "FileBased", "unitsPerJob": 99, **data},
        }
        write_files(tmp_path, {"job.sh": "", "t.json": json.dumps(table)})
        (files,), warnings = planned(tmp_path / "t.json", overrides, **settings or {})
        return files, warnings

    return run


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, empty) for key in ("userInputFiles", "inputBlocks") for empty in ([], ["\n"], ["", " "], "")],
        *[("userInputFile", name) for name in ("empty.txt", "blank.txt", "")],
        *[(key, " ") for key in ("lumiMask", "runRange", "inputDataset", "secondaryInputDataset", "catalog")],
        *[("runRange", value) for value in (",", " , ", 0, [], False, "9-3", "3-", "1.5")],
        *[
            ("totalUnits", value)
            for value in ("", 1.0, -2, -0.5, 2.5, float("-inf"), " ", [], "1.000", "1,000")
        ],
        *[("lumiMask", value) for value in ("empty.txt", "none.json", "back.json", {}, [])],
    ],
)
def test_an_empty_or_malformed_selection_is_refused(plan, tmp_path, key, value):
    write_files(tmp_path, {"empty.txt": "", "blank.txt": "\ufeff\r\n \r\n"})
    write_files(tmp_path, {"none.json": '{"1": []}', "back.json": '{"1": [[1, 1], [4, 2]]}'})
    with pytest.raises(Refuse, match=key) as refusal:
        plan(**{"catalog": CATALOG, key: value})
    assert "things are wrong" not in str(refusal.value)


@pytest.mark.parametrize("key", ["userInputFiles", "inputBlocks", "lumiMask", "runRange", "totalUnits"])
def test_an_override_lifts_a_selection_only_if_it_says_none(plan, tmp_path, key):
    write_files(tmp_path, {"m.json": '{"1": [[1, 1]]}'})
    narrow = {"userInputFiles": ["/store/1.root"], "inputBlocks": ["1"], "lumiMask": "m.json"}
    data = {"catalog": CATALOG, key: (narrow | {"runRange": "7", "totalUnits": 1})[key]}
    for empty in ("", " ", ",", "[]"):
        with pytest.raises(Refuse, match=key):
            plan({f"data.{key.lower()}": empty}, **data)
    for unset in ("None", None):
        assert len(plan({f"Data.{key}": unset}, **data)[0]) == 4


@pytest.mark.parametrize(
    "line",
    [
        *("/store/b.root   1200", "/store/b.root\t1200", "1200 /store/b.root", "/store/b.root,1200"),
        *("/store/b.root;", "'/store/b.root',", '"/store/b.root"', "[/store/b.root", "#/store/b.root"),
        *("/store/b.root\n/store/c.root\n", "root://host//store/b.root?x=1 7", "/data/b.root 1200"),
        *("/store/b\u200b.root", "/store/*.root", "/store/d/", "root://host", "file:"),
    ],
)
def test_a_line_that_is_not_one_file_name_is_named(plan, tmp_path, line):
    with pytest.raises(Refuse, match=r"^Data.userInputFiles, item 3: "):
        plan(userInputFiles=["/store/a.root", "", line])
    if "\n" not in line:
        write_files(tmp_path, {"list.txt": f"/store/a.root\r\n\r\n{line}\r\n"})
        with pytest.raises(Refuse, match=r"list.txt, line 3: "):
            plan(userInputFile="list.txt")


def test_folders_patterns_and_lists_give_their_files_in_order(plan, tmp_path):
    names = [
        "dy/0/b.root",
        "dy/0/a.root",
        "dy/1/c.root",
        "tt [v2]/d.root",
        "w/e.root",
        "w/x/f.root",
        "l/g.csv",
    ]
    write_files(tmp_path, dict.fromkeys([*names, "dy/.hidden", "dy/.cache/z.root", "w/log.txt"], "1 2\n"))
    lists = {"das.txt": "\ufeff/store/2.root\r\n\r\n/store/1.root \r\n", "l/own": "g.csv\nw/*.root\n"}
    write_files(tmp_path, lists)

    def found(given, **data):
        return [name.replace(f"{tmp_path}/", "@") for name in plan(userInputFiles=given, **data)[0]]

    assert (
        found(["dy"]) == found("dy/") == found(["dy/*"]) == ["@dy/0/a.root", "@dy/0/b.root", "@dy/1/c.root"]
    )
    assert found([f"{tmp_path}/dy/[01]/?.root", "tt [v2]"], totalUnits=1) == ["@dy/0/a.root"]
    assert found(["tt [v2]", "w/**/*.root"]) == ["@tt [v2]/d.root", "@w/e.root", "@w/x/f.root"]
    assert found(["file:w/*.root"]) == found(["file:w/e.root"]) == ["file:@w/e.root"]
    assert found(["das.txt"]) == found("das.txt") == ["/store/1.root", "/store/2.root"]
    assert found(["das.txt"], totalUnits=1) == ["/store/2.root"]
    assert found("l/own") == ["@l/g.csv", "@w/e.root"]
    assert found(["w/log.txt", "file:das.txt"]) == ["@w/log.txt", "file:@das.txt"]
    assert plan({"Data.userInputFiles": "das.txt"}, catalog=CATALOG)[0] == ["/store/1.root", "/store/2.root"]
    assert "repeats 1 name" in plan(userInputFiles=["dy", "dy/1/c.root"])[1]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("d/*.rot", "item 2: 'd/*.rot' matches no file"),
        ("d/nano_[5-7].root", "matches no file"),
        ("root://host//d/*.root", "is a pattern"),
        ("bare", "has no files"),
        ("d", "different endings or at different depths"),
        ("nested", "different endings or at different depths"),
        ("none.txt", "none.txt is empty"),
        ("title.txt", "title.txt, line 1: 'Showing 2 results' is more than one"),
        ("wide.txt", "wide.txt is not UTF-8"),
    ],
)
def test_a_folder_pattern_or_list_that_leaves_a_doubt_is_refused(plan, tmp_path, item, cause):
    names = ["d/a.root", "d/a.log", "bare/.keep", "nested/a.root", "nested/failed/a.root", "none.txt"]
    lists = {"title.txt": "Showing 2 results\n/store/a.root\n", "wide.txt": "/store/a.root".encode("utf-16")}
    write_files(tmp_path, dict.fromkeys(names, "") | lists)
    with pytest.raises(Refuse, match=re.escape(cause)):
        plan(userInputFiles=["/store/z.root", item])


@pytest.mark.parametrize("item", ["d", "d/**", "d/*/a.root", "d/**/*.root"])
def test_a_folder_that_cannot_be_read_is_not_passed_over(plan, tmp_path, monkeypatch, item):
    write_files(tmp_path, {"d/0/a.root": "", "d/1/a.root": ""})
    access = os.access  # No mode keeps root out.
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path / "d/1" and access(path, mode))
    with pytest.raises(Refuse, match="d/1, which you may not read"):
        plan(userInputFiles=[item])


@pytest.mark.parametrize(
    ("exclude", "left"),
    [
        (["/store/gold/a.root"], "bc"),
        (["root://other//store/gold/a.root", "/store/gold/x/b.root"], "c"),
        ("a.root", "bc"),
        (["x/b.root"], "ac"),
        (["[ac].root"], "b"),
        (["*old*"], "ab"),
        (["/store/gold/*"], "c"),
        (["gold/x/"], "ac"),
        (["bad.txt"], "b"),
        (["none.txt"], "abc"),
        (["old/a.root"], "abc"),
    ],
)
def test_files_are_excluded_by_name_or_pattern(plan, tmp_path, exclude, left):
    files = {"a": "/store/gold/a.root", "b": "root://eos//eos/cms/store/gold/x/b.root", "c": "/d/c.root"}
    files["c"] = "/d/cold.root" if exclude == ["*old*"] else files["c"]
    write_files(tmp_path, {"bad.txt": "/store/gold/a.root\r\n\r\nc.root\r\n", "none.txt": ""})
    found, warnings = plan(userInputFiles=[*files.values()], excludeFiles=exclude)
    assert found == sorted(files[key] for key in left)
    assert ("no file of the input fits old/a.root" in warnings) == (exclude == ["old/a.root"])


@pytest.mark.parametrize(
    ("exclude", "cause"),
    [
        (["a.root"], "'a.root' fits /store/d/a.root, /store/e/a.root"),
        (["bda.txt"], "'bda.txt' does not exist"),
        (["*"], "leaves out all of its input"),
        (["bad.txt"], "bad.txt, line 2: '/store/d/a.root corrupt' is more than one"),
        ([f"{n}*" for n in range(101)], "over the limit of 100 patterns"),
    ],
)
def test_an_exclusion_that_leaves_a_doubt_is_refused(plan, tmp_path, exclude, cause):
    write_files(tmp_path, {"bad.txt": "\n/store/d/a.root corrupt\n"})
    with pytest.raises(Refuse, match=re.escape(cause)):
        plan(userInputFiles=["/store/d/a.root", "/store/e/a.root"], excludeFiles=exclude)


def test_an_excluded_file_need_not_be_readable(plan):
    catalog = [{"lfn": "/store/a.root"}, {"lfn": "/store/lost.root", "sites": []}]
    assert plan(catalog=catalog, excludeFiles=["lost.root"])[0] == ["/store/a.root"]


def test_odd_names_of_real_files_and_a_list_saved_on_windows_are_taken(plan, tmp_path):
    write_files(tmp_path, {"my data, 2.root": "", "far/a b.root": ""})
    names = ["\ufeff/store/a.root\r\n", "my data, 2.root", "a b.root", "https://host/get?ids=1,2", "\r\n"]
    assert plan(userInputFiles=names, sandbox=["far/a b.root"])[0] == sorted(
        ["/store/a.root", f"{tmp_path}/my data, 2.root", "a b.root", names[3]]
    )


SAME = [
    ("/store/d/a.root", "root://cms-xrd-global.cern.ch//store/d/a.root"),
    ("root://one.example//store/d/a.root", "root://two.example:1094///store/d/a.root?tried=x"),
    ("/store/d/a.root", "root://one.example//store/test/xrootd/T2_XX_Two/store/d/a.root"),
    ("/store/d/a.root", "//store//d/./e/../a.root"),
    ("file:/data/a.root", "/data/a.root"),
    ("file:///data/a.root", "file://localhost/data//a.root"),
    ("a.root", "file:./a.root"),
    ("root://HOST//data/a.root", "root://host:1094/data/a.root"),
]
PERHAPS_THE_SAME = [
    ("/store/d/a.root", "root://eos.example//eos/cms/store/d/a.root"),
    ("/store/d/a.root", "file:/eos/cms/store/d/a.root"),
    ("/eos/user/a.root", "root://eos.example//eos/user/a.root"),
    ("root://one.example//data/a.root", "root://two.example//data/a.root"),
]
DIFFERENT = [
    ("/store/d/a.root", "/store/e/a.root"),
    ("/store/d/a.root", "/store/d/A.root"),
    ("/data/2023/store/a.root", "/data/2024/store/a.root"),
    ("https://host/get?id=1", "https://host/get?id=2"),
    ("root://host//store/a.zip#1.root", "root://host//store/a.zip#2.root"),
]


@pytest.mark.parametrize("names", SAME)
def test_a_file_under_two_names_is_read_once(plan, names):
    files, warnings = plan(userInputFiles=names)
    assert files == [names[0]] and "repeats 1 name" in warnings and names[1] in warnings


@pytest.mark.parametrize("names", PERHAPS_THE_SAME)
def test_names_that_may_be_one_file_are_refused(plan, names):
    with pytest.raises(Refuse, match="may be the same file") as refusal:
        plan(userInputFiles=names)
    assert all(name in str(refusal.value) for name in names)


@pytest.mark.parametrize("names", SAME + PERHAPS_THE_SAME)
def test_a_catalogue_cannot_describe_a_file_twice(plan, names):
    with pytest.raises(Refuse, match=r"^Data.catalog.*(more than once|may be the same file)"):
        plan(catalog=[{"lfn": name} for name in names])


@pytest.mark.parametrize("names", DIFFERENT)
def test_similar_names_of_different_files_are_all_read(plan, names):
    assert (
        plan(userInputFiles=names) == plan(catalog=[{"lfn": name} for name in names]) == (sorted(names), "")
    )


def test_the_disk_says_which_local_names_are_one_file(plan, tmp_path):
    write_files(tmp_path, {"d/a": "1", "d/e/b": "2", "a": "3"})
    (tmp_path / "link").symlink_to("d/a")
    (tmp_path / "deep").symlink_to("d/e")
    os.link(tmp_path / "d/a", tmp_path / "hard")
    real = f"{tmp_path}/d/a"
    for other in (real, "file:link", "hard", "deep/../a"):
        files, warnings = plan(userInputFiles=["d/a", other, "a"])
        assert files == [f"{tmp_path}/a", real] and "repeats 1 name" in warnings
        with pytest.raises(Refuse, match="more than once"):
            plan(catalog=[{"lfn": "d/a"}, {"lfn": other}])
    assert plan(catalog=[{"lfn": "d/a"}, {"lfn": "a"}], userInputFiles=["link"])[0] == [real]
    assert plan(settings=REAL_POOL, userInputFiles=[real, f"{tmp_path}/link"])[0] == [real]
    assert plan(userInputFiles=["a", "./a"], sandbox=["a"])[0] == ["a"]
    with pytest.raises(Refuse, match="may be the same file"):
        plan(userInputFiles=["a", f"{tmp_path}/a"], sandbox=["a"])


def test_a_block_is_taken_once_and_a_short_name_must_be_one_blocks(plan):
    files, warnings = plan(catalog=CATALOG, inputBlocks=["1\r\n", "/A#1", "\n"])
    assert (files, warnings) == (["/store/1.root"], "")
    assert plan(catalog=CATALOG, inputBlocks=["/B#2"]) == (["/store/3.root"], "")
    with pytest.raises(Refuse, match="'2' fits /A#2, /B#2"):
        plan(catalog=CATALOG, inputBlocks=["2"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"lfn": "job.sh", "events": 1, "lfn": "t.json"}', "lfn is given twice"),
        ('{"lfn": "job.sh", "lumis": {"1": [1], "1": [2]}}', "1 is given twice"),
        ('{"lfn": "a", "lumis": {"1": [1], "01": [2]}}', "1 is given twice"),
        ('{"lfn": " "}', "is blank"),
        ('{"lfn": "/store/a.root 1200"}', "more than one file's name"),
        ('{"lfn": "a", "parents": ["/store/p.root,/store/q.root"]}', "more than one file's name"),
    ],
)
def test_a_catalogue_loses_nothing_to_a_slip(plan, text, cause):
    with pytest.raises(Refuse, match=f"^Data.catalog, file 1: .*{cause}"):
        plan(catalog=f"[{text}]".encode())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("useParent", True),
        ("secondaryInputDataset", "/A/B/RAW"),
        ("inputBlocks", ["1"]),
        ("publication", True),
    ],
)
def test_a_key_that_would_do_nothing_is_refused_on_a_real_pool(plan, key, value):
    data = {"userInputFiles": ["/store/a.root"], key: value}
    assert f"Data.{key}" in plan(**data)[1]
    with pytest.raises(Refuse, match=f"Data.{key}"):
        plan(settings=REAL_POOL, **data)


def test_crabs_defaults_are_not_refused(tmp_path):
    lines = "config.Data.useParent = config.Data.publication = False; config.Data.inputBlocks = None\n"
    lines += "config.Data.secondaryInputDataset = ''; config.Data.totalUnits = -1"
    assert planned(write_config(tmp_path, lines), **REAL_POOL) == ([["/store/a.root"]], "")


def test_a_catalogue_cannot_have_two_lists(plan):
    with pytest.raises(Refuse, match="two lists"):
        plan(catalog=b'{"files": [{"lfn": "job.sh"}], "files": [{"lfn": "t.json"}]}')


def test_a_catalogue_is_not_passed_off_as_another_dataset(plan):
    with pytest.raises(Refuse, match=r"inputDataset is /B, but .* files of /A"):
        plan(catalog=CATALOG, inputDataset="/B")
    assert plan(catalog=CATALOG, inputDataset="/B", inputBlocks=["/B#2"])[0] == ["/store/3.root"]


@pytest.mark.parametrize(("text", "cause"), [("\n", "is empty"), ("a\u00a0= 1", "no-break spaces")])
def test_a_cause_that_cannot_be_seen_is_named(tmp_path, plan, text, cause):
    write_files(tmp_path, {"t.toml": text, "empty": ""})
    with pytest.raises(Refuse, match=cause):
        planned(tmp_path / "t.toml")
    for key in ("catalog", "lumiMask"):
        with pytest.raises(Refuse, match=f"{key} empty is empty"):
            plan(**{"catalog": CATALOG, key: "empty"})


def test_a_generation_cannot_have_what_needs_a_dataset(plan):
    task = {"JobType.pluginName": "PrivateMC"}
    with pytest.raises(Refuse, match=r"Data\.useParent has no effect"):
        plan(task, REAL_POOL, splitting="EventBased", totalUnits=5, useParent=True)


def test_a_count_of_events_that_nobody_knows_is_not_everything(plan):
    catalog = [{"lfn": "/store/a.root", "lumis": {"1": [1, 2]}}]
    with pytest.raises(Refuse, match="totalUnits counts events"):
        plan(catalog=catalog, splitting="EventAwareLumiBased", totalUnits=1)


def test_a_path_on_the_command_line_starts_at_the_current_folder(plan, tmp_path, monkeypatch):
    write_files(tmp_path, {"m.json": '{"1": [[1, 1]]}', "here/m.json": '{"1": [[2, 2]]}'})
    write_files(tmp_path, {"list": "/store/1.root", "here/list": "/store/3.root"})
    monkeypatch.chdir(tmp_path / "here")
    assert plan({"Data.lumiMask": "m.json"}, catalog=CATALOG)[0] == ["/store/2.root"]
    assert plan({"Data.userInputFile": "list"}, catalog=CATALOG)[0] == ["/store/3.root"]
    assert plan({"Data.unitsPerJob": "9"}, catalog=CATALOG, lumiMask="m.json")[0] == ["/store/1.root"]


def jdl(folder, text):
    write_files(folder, {"t.jdl": f'Executable = "/bin/true";\n{text}'})
    return planned(folder / "t.jdl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[(f"InputData = {empty};", "names no file") for empty in ("{}", '{""}', '{" "}', '","')],
        ('InputData = %s; Parameters = {{"/vo/a"}, {}};', "names no file"),
        ('InputData = "%s"; Parameters = {"/vo/a", ""};', "names no file"),
        ('InputData = {"/vo/a /vo/b"};', "more than one file's name"),
        ('InputData = {"/vo/%(File)s"}; Parameters = 2;', "placeholder"),
        ('InputData = {"/vo/a"}; inputdata = {"/vo/b"};', "given twice"),
        ('InputData = %s; Parameters = {"/vo/a", "/vo/b", "LFN:/vo//a"};', "jobs 1 and 3"),
    ],
)
def test_input_data_is_not_guessed_at(tmp_path, text, cause):
    with pytest.raises(Refuse, match=f"line 2, .*InputData .*{re.escape(cause)}"):
        jdl(tmp_path, text)


def test_a_job_gets_each_file_of_input_data_once(tmp_path):
    write_files(tmp_path, {"a": ""})
    (tmp_path / "link").symlink_to("a")
    text = 'InputData = {"/vo/a", " LFN:/vo/a", "@/a", "@/link"};'.replace("@", str(tmp_path))
    jobs, warnings = jdl(tmp_path, text)
    assert jobs == [["/vo/a", f"{tmp_path}/a"]] and "InputData repeats" in warnings
    assert jdl(tmp_path, 'InputData = "";')[0] == [[]]


def test_jobs_may_do_different_things_with_one_file(tmp_path):
    jobs, warnings = jdl(tmp_path, 'InputData = "/vo/a"; Parameters = 2;')
    assert jobs == [["/vo/a"]] * 2 and "several jobs" not in warnings
    jobs, warnings = jdl(tmp_path, 'InputData = %s; Arguments = "%n"; Parameters = {"/a", "/b", "/a"};')
    assert len(jobs) == 3 and "gives /a to several jobs" in warnings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('Arguments = "--seed %s"; Parameters = 3;', "same in every job. Set ParameterStep:"),
        ('Arguments = "%(M)s"; Parameters = {a, b}; ParameterStart.M = 9;', "Set ParameterStep.M:"),
        ('Arguments = "%s"; Parameters.M = {a, b};', "same in every job"),
        ('Arguments = "%(mass)s"; Parameters.Mass = {1, 2};', "Did you mean %(Mass)s?"),
        ('Arguments = "%s"; Parameter = {1, 2};', "Did you mean Parameters?"),
        ('Arguments = "%s"; Parameters = 2; ParameterStrt = 5; ParameterStep = 1;', "mean ParameterStart?"),
        ('Arguments = "%s"; ParameterStart = 1;', "needs Parameters"),
        ('OutputSanbox = {"a"};', "Did you mean OutputSandbox?"),
        ('OutputSandbox = {"a"}; OutputSandbox = {"b"};', "given twice"),
        ("Parameters = {a\n b};", "',' is missing"),
        ("Parameters = {a}; Parameters = {b};", "given twice"),
    ],
)
def test_a_slip_that_would_change_the_jobs_work_is_refused(tmp_path, text, cause):
    with pytest.raises(Refuse, match=f"line 2, .*{re.escape(cause)}"):
        jdl(tmp_path, text)


def test_what_only_resembles_a_slip_is_taken(tmp_path):
    text = """Arguments = "x"; Arguments = "%s '%(message)s'"; Parameters = 2; ParameterStep = 0;
        InputDataType = DATA; OutputSandboxLFN = x; Parameter = 3;"""
    jobs, warnings = jdl(tmp_path, text)
    assert len(jobs) == 2 and "Arguments is set again" in warnings


def test_output_data_comes_back(tmp_path):
    text = 'Executable = x; OutputSandbox = a; OutputData = {"a", "*.root", "LFN:/vo/user/b.dst"};'
    write_files(tmp_path, {"t.jdl": text})
    assert read(tmp_path / "t.jdl").jobs[0].command.outputs == ("a", "*.root", "b.dst")
