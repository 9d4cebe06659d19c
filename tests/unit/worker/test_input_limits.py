"""Input beyond a stated limit is refused by name, by a process that cannot have more than 1 GB."""

import gzip
import io
import json
import resource
import tarfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.service import ROOT, write_task
from tests.support.task_files import read, refusal_by, write_config
from worker.api import MB, Refuse
from worker.engine.tasks import _as_object
from worker.reading import MAX_DEPTH, check_json, check_toml
from worker.settings.core import LimitSettings
from worker.settings.loading import load_settings
from worker.store.sandbox import check_sandbox

pytestmark = pytest.mark.slow

FULL = 19 * MB
RECORD = json.loads((ROOT / "tests/data/records/lumibased_mask_site_lists.json").read_text())
JDL = "Executable = x;\n"


@pytest.fixture(scope="module")
def refusal():
    """`refusal(function, *arguments)` gives the message. Any other exception, MemoryError too, is raised."""
    limit = (resource.RLIMIT_AS, (1024 * MB, 1024 * MB))
    with ProcessPoolExecutor(1, get_context("spawn"), resource.setrlimit, limit) as small:

        def message(function, *arguments):
            text = small.submit(refusal_by, function, *arguments).result()
            assert len(text) < 1000
            return text

        yield message


def filled(piece):
    return piece * (FULL // len(piece))


def numbered(pattern, count):
    return "".join(pattern % number for number in range(count))


def record_with(**fields):
    return json.dumps(RECORD | fields)


FILES = {
    "key.toml": (lambda: "a" + ".a" * 30_000 + " = 1", "20 parts in a dotted key"),
    "quoted_key.toml": (lambda: "[" + "'a' . \"b\" ." * 15_000 + "c]", "20 parts in a dotted key"),
    "keys.toml": (lambda: numbered("k%d" + ".1" * 15 + "=1\n", 100_000), "100000 keys"),
    "tables.toml": (lambda: numbered("[t%d]\n", 1_000_000), "100000 keys"),
    "inline.toml": (lambda: "a = " + "{a = " * 100_000, "20 levels"),
    "values.toml": (lambda: "a = [" + filled("{},") + "]", "2000000 values"),
    "number.toml": (lambda: "a = 0x" + filled("f"), "1000 characters in a number"),
    "deep.json": (lambda: '{"Ads": {"A": ' + "[" * 500 + "]" * 500 + "}}", "20 levels"),
    "values.json": (lambda: "[" + filled("{},") + "1]", "2000000 values"),
    "texts.json": (lambda: filled('""'), "2000000 values"),
    "open.json": (lambda: '"' + filled('\\"'), "not valid JSON"),
    "name.json": (lambda: '{"' + filled("x") + '": 1}', "Unknown key xxx"),
    "record.json": (lambda: '{"tm_taskname": [' + filled("[],") + "1]}", "2000000 values"),
    "mask_in_record.json": (
        lambda: record_with(tm_split_args={"runs": ["1"], "lumis": [filled("1,1,") + "1,1"]}),
        "1000000 ranges",
    ),
    "lines.jdl": (lambda: JDL + filled("#\n"), "1000000 lines"),
    "list_in_text.jdl": (lambda: JDL + 'OutputSandbox = "' + filled("ab,") + '"', "500000 values"),
    "each_job.jdl": (lambda: JDL + 'Parameters = 10000; Tags = "' + "ab," * 1500 + '"', "50 MB"),
}


@pytest.mark.parametrize("name", FILES)
def test_task_files(refusal, tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_text(content())
    assert message in refusal(read, tmp_path / name)
    (tmp_path / name).unlink()


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("lumiMask", lambda: '{"1": [' + filled("[],") + "[]]}", "lumiMask is over the limit of 2000000"),
        ("lumiMask", lambda: '{"1": ' * 100_000, "lumiMask is over the limit of 20 levels"),
        ("userInputFile", lambda: filled("ab\n"), "2000000 lines"),
        ("catalog", lambda: "[" + "{}," * 30 * MB + "{}]", "1000000 files"),
        ("catalog", lambda: '\ufeff{"files": [' + "{}," * 1_000_000 + "{}]}", "1000000 files"),
        ("catalog", lambda: "[" + "0," * 40 * MB + "0]", "a table for each file"),
        ("catalog", lambda: '[{}, {"lumis": {"1": [' + "300," * 20 * MB + "1]}}]", "file 2: it is over"),
    ],
)
def test_files_that_a_task_names(refusal, tmp_path, key, content, message):
    (tmp_path / "named").write_text(content())
    assert message in refusal(read, write_task(tmp_path, Data={key: "named"}))
    (tmp_path / "named").unlink()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.Data.inputBlocks = range(10**12)", "inputBlocks takes it over the limit of 2000000 values"),
        ("config.Data.inputBlocks = ['x' * 10**6] * 10**6", "inputBlocks takes it over the limit of 20 MB"),
        ("config.Ads.A = [{'x' * 10**6: 1}] * 10**6", "over the limit of 20 MB"),
        ("config.Ads.A = loop = []; loop.append(loop)", "Ads.A is over the limit of 20 levels"),
        ("config.Data.runRange = '1,' * 9 * 10**6", "runRange is over the limit of 1000000 ranges"),
    ],
)
def test_what_a_crab_config_makes(refusal, tmp_path, line, message):
    assert message in refusal(read, write_config(tmp_path, line))


def test_settings_and_pushed_records(refusal, tmp_path):
    (tmp_path / "site.toml").write_text(FILES["key.toml"][0]())
    assert "20 parts" in refusal(load_settings, {"TASKWORKER_CONFIG": str(tmp_path / "site.toml")})
    assert "20 levels" in refusal(load_settings, {"TASKWORKER_RETRY_INTERVAL": "[" * 100_000})
    assert "20 parts" in refusal(load_settings, {"TASKWORKER_PLUGINS" + "__A" * 5000: "1"})
    assert "2000000 values" in refusal(_as_object, FILES["record.json"][0]())


@given(st.lists(st.sampled_from([*"\"'\\#\n", "[" * 30, "a." * 30, "9" * 1001, '"""', "'''"])).map("".join))
def test_only_what_stands_outside_text_and_comments_counts(text):
    quoted, line = json.dumps(text), text.replace("\n", "")
    spellings = [quoted, f'""{quoted}""', f"1 # {line}\n", "'" + line.replace("'", "") + "'"]
    spellings += ["'''" + text.replace("'", "'x") + "''''"]
    for spelling in spellings:
        toml = f"a = {spelling}\nb = "
        deepest = toml + "[" * MAX_DEPTH + "]" * MAX_DEPTH
        assert tomllib.loads(deepest)
        check_toml(deepest, "It")
        with pytest.raises(Refuse, match="levels"):
            check_toml(toml + "[" * (MAX_DEPTH + 1), "It")
    check_json("[" * MAX_DEPTH + quoted, "It")
    with pytest.raises(Refuse, match="levels"):
        check_json(f"[{quoted}," + "[" * MAX_DEPTH, "It")


def tar_of(files, mode="w:gz"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zeros_as(kind):
    """A member of 2 GB. A gzip file may be several, one after the other."""
    member = tarfile.TarInfo("zeros")
    member.size, member.type = 2048 * MB, kind
    return gzip.compress(member.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(bytes(MB)) * 2049


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: zeros_as(tarfile.REGTYPE), "1200 MB when unpacked"),
        (lambda: tar_of({"a": b"", "in.tgz": zeros_as(tarfile.REGTYPE)}, "w:bz2"), "1200 MB when unpacked"),
        (lambda: zeros_as(tarfile.GNUTYPE_LONGNAME), "64 KB of name"),
        (lambda: zeros_as(tarfile.XHDTYPE), "64 KB of name"),
        (lambda: gzip.compress(tarfile.TarInfo("a").tobuf() * 1000) * 2000, "100000 files"),
    ],
)
def test_sandboxes(refusal, tmp_path, content, message):
    (tmp_path / "sandbox").write_bytes(content())
    assert message in refusal(check_sandbox, tmp_path / "sandbox", LimitSettings())


def test_files_are_refused_before_they_are_packed(refusal, tmp_path):
    with (tmp_path / "zeros").open("wb") as sparse:
        sparse.truncate(1 << 40)
    (tmp_path / "job.jdl").write_text(JDL + "InputSandbox = zeros;")
    (tmp_path / "in.tar.gz").write_bytes(zeros_as(tarfile.REGTYPE))
    assert "1200 MB when unpacked" in refusal(read, tmp_path / "job.jdl")
    for name in ("zeros", "in.tar.gz"):
        assert "1200 MB when unpacked" in refusal(read, write_task(tmp_path, JobType={"inputFiles": [name]}))
    (tmp_path / "zeros").unlink()


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_the_count_is_exact_whatever_packed_the_sandbox(tmp_path, mode):
    inner = tar_of({"a": bytes(MB // 2), "b": b""}, mode)
    rest = bytes(2 * MB - MB // 2 - len(inner) - 6)

    def admit(files):
        (tmp_path / "sandbox").write_bytes(tar_of({"in.tar": inner, "bad.tgz": b"BZh9..", **files}, mode))
        check_sandbox(tmp_path / "sandbox", LimitSettings(max_unpacked_mb=2, max_sandbox_files=5))

    admit({"rest": rest})
    with pytest.raises(Refuse, match="2 MB when unpacked"):
        admit({"rest": rest + b"x"})
    with pytest.raises(Refuse, match="5 files"):
        admit({"rest": b"", "more": b""})
