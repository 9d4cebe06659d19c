"""The JDL format. Tests named "ours" are of the points in which we differ from DIRAC on purpose."""

import getpass
import json
import random
import re
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugins.formats.jdl import JdlFormat
from plugins.formats.jdl.syntax import parse
from tests.support.placing import planned, read_jdl, settings_with
from tests.support.service import EXAMPLES
from tests.vectors import parametric
from worker.contracts.plugins import TaskFile
from worker.errors import Refuse
from worker.model.jobs import Resources
from worker.model.request import Submitter
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.settings.core import LimitSettings
from worker.store.artifacts import FolderStore

VECTORS = [
    json.loads(line) for line in Path(parametric.__file__).with_suffix(".jsonl").read_text().splitlines()
]
EXAMPLE = EXAMPLES / "parametric/scan.jdl"


def values(text):
    return {attribute.name: attribute.value for attribute in parse(text)}


def expanded(text, name="Arguments"):
    jobs = parametric.result({"jdl": f"Executable = x;\n{text}"})
    return jobs if isinstance(jobs, dict) else [job[name] for job in jobs]


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_we_agree_with_dirac(case):
    refused = case["expected"] == "refused"
    assert parametric.result(case) == ({"refused": case["reason"]} if refused else case["expected"])


@pytest.mark.parametrize(
    "bare",
    [
        "std.out",
        "/bin/echo",
        "-n 5",
        "007",
        "*.log",
        "/*.log",
        "%(X)s",
        "ERROR",
        "2024-10-01",
        "1.10",
        "0.",
        "8Processors",
        "'x y'",
        "a\\td",
        "--x=1 y=2",
        "${HOME}/a[0]",
        "#1",
        "http://host/a#b",
    ],
)
def test_a_bare_value_is_text(bare):
    assert values(f"A = {bare} ;B={{ {bare} }}") == {"A": bare, "B": (bare,)}
    assert values(f"[A = {bare}]") == {"A": bare}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (";;A = 1;;A = 2", {"A": "2"}),
        ("[ A = 1; ];\n", {"A": "1"}),
        ('A = "a\r\nb"; B = c\r\nd;\r\n', {"A": "ab", "B": "cd"}),
        ('A = {}; B = {"a",}; C = {{a, b}, {}}', {"A": (), "B": ("a",), "C": (("a", "b"), ())}),
        ('A = "a" , "b"; B = "c:\\"', {"A": "a, b", "B": "c:\\"}),
        ('A = x == "a;b" &&\n y == 2;', {"A": "x == a;b && y == 2"}),
        ("A = [ B = 1; C = {2} ]; D = 3", {"A": "[B = 1; C = {2}]", "D": "3"}),
        ('A = {\n#a, "b\n c\n  # d;\n ,e};\nB = "#f\n#g"', {"A": ("c", "e"), "B": "#f#g"}),
        ('#x = "1;\nA = 1\n# y; z = 2\n;', {"A": "1"}),
    ],
)
def test_the_dialect(text, expected):
    assert values(text) == expected


def test_ours_comments_wherever_a_statement_may_begin():
    text = '// a\n[ /* b;\n c = "d */ A = 1; # e = f;\nB = 2; //g\n/*h*/C = {"x", // i\n y, /* j */ z}; ] # k'
    assert values(text) == {"A": "1", "B": "2", "C": ("x", "y", "z")}


def test_ours_punctuation_and_blanks_in_quotes_are_text():
    text = 'Arguments = "a[0]; echo %s]"; Parameters = {"a b", " c,d "}'
    assert expanded(text) == ["a[0]; echo a b]", "a[0]; echo  c,d ]"]


def test_ours_known_names_in_any_case_draw_a_warning(tmp_path):
    request = read_jdl(
        tmp_path, 'executable = x; jobName = Fit; PARAMETERS.m = {1}; arguments = "%(m)s %(N)s"'
    )
    assert (request.jobs[0].command.arguments, request.name.rpartition("_crab_")[2]) == ("1 %(N)s", "Fit")
    assert "job.jdl: line 1: jobName is read as JobName; DIRAC ignores it." in request.warnings
    assert len(request.warnings) == 4


def test_ours_attributes_without_effect_draw_a_warning(tmp_path):
    lines = [
        "Executable = x",
        "SitesList = a",
        "Requirements = [ A = 1 ]",
        "OutputData = a",
        "InputData = /a",
    ]
    lines += [
        "InputSandbox = LFN:/b",
        "ParameterStep = 1",
        "Platform = EL9",
        "Platforms = EL8",
        "Priorty = 1",
    ]
    warnings = read_jdl(tmp_path, ";\n".join(lines)).warnings
    assert sorted(int(re.search(r"line (\d+): .* no effect", w)[1]) for w in warnings) == [
        2,
        3,
        4,
        5,
        6,
        7,
        9,
        10,
    ]
    assert any("Priorty has no effect. Did you mean Priority?" in warning for warning in warnings)


@pytest.mark.parametrize("value", ["abc", '"a, b"', "2.0", '""', "{}", "-1"])
def test_ours_parameters_must_be_a_list_or_a_count(value):
    assert expanded(f"Parameters = {value}") == {"refused": "bad_count"}


def test_ours_named_lists_give_the_count():
    text = 'Arguments = "%s %(A)s %(B)s"; Parameters.A = {a, b}; ParameterStep.B = 2;'
    assert expanded(text) == ["1 a 1", "1 b 3"]
    assert expanded(text + "Parameters.C = {c}") == {"refused": "length_mismatch"}


def test_ours_input_files_are_sought_after_substitution(tmp_path):
    for name in ("in_a.txt", "in_b.txt"):
        (tmp_path / name).write_text(name)
    text = "Executable = cat;\nInputSandbox = in_%s.txt;\nParameters = {a, b"
    assert [list(job.command.inputs) for job in read_jdl(tmp_path, text + "}").jobs] == [
        ["in_a.txt"],
        ["in_b.txt"],
    ]
    with pytest.raises(Refuse, match=r"line 2, column 1: InputSandbox names in_c.txt, .* \(job 3\)"):
        read_jdl(tmp_path, text + ", c}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Arguments = "%% %%s %(No)s %d"; Parameters = {a}', ["%% %a %(No)s %d"]),
        ('Arguments = "%s"; Parameters = {"%n %s"}', ["%n %s"]),
        ("Arguments = %s; Parameters = {a}; ParameterStep = two", ["a"]),
        ("Arguments = %s; Parameters = 2; ParameterStep = 0; ParameterFactor = 0.", ["1.0", "0.0"]),
        ("Arguments = %s; Parameters = 2; ParameterStart = 007; ParameterStep = 1e-1", ["7.0", "7.1"]),
        ("Arguments = %s; Parameters = 2; ParameterStep = nan", {"refused": "bad_number"}),
        ("Arguments = %s; Parameters = 100; ParameterFactor = 1e9", {"refused": "bad_number"}),
    ],
)
def test_substitution(text, expected):
    assert expanded(text) == expected


def test_each_job_has_its_own_command_and_demands(tmp_path):
    first, second = read_jdl(
        tmp_path,
        """Executable = "$HOME/x"; Arguments = "%j of %n"; Parameters = {1, 9}; Priority = %s; RAM = 2;
        Parameters.Out = {{a, b}, {}}; OutputSandbox = "%(Out)s"; StdError = ""; CPUTime = "3601";
        ExecutionEnvironment = {"A=x%2Cy%20z", B = %j}; Site = "T3_XX_Local", "ANY"; Tags = {b, "a, b"};
        MinNumberOfProcessors = %s; MaxNumberOfProcessors = 16""",
    ).jobs
    assert (first.id, first.command.arguments, first.command.outputs) == ("1", "1 of 0", ("a", "b"))
    assert (second.command.stderr, second.command.outputs) == ("std.err", ())
    assert second.command.environment == {"A": "x,y z", "B": "2"}
    assert second.resources == Resources(
        memory_mb=2048, runtime_min=61, cores=9, priority=9, whitelist=("T3_XX_Local",)
    )
    assert (second.needs.tags, second.needs.max_cores) == (("a", "b"), 16)


def test_the_sandbox_holds_each_file_once_and_a_script_that_it_forgot(tmp_path):
    for name in ("bin/run.sh", "a/card", "b/card", "lib/x.py", "1.dat", "2.dat"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    text = "Executable = ./bin/run.sh; Parameters = {a, b, a}; InputSandbox = {%s/card, lib/, *.dat}"
    (tmp_path / "job.jdl").write_text(text)
    with (
        planned(tmp_path / "job.jdl", Settings()) as context,
        context.artifacts.open(context.request.sandbox) as file,
    ):
        inputs = [job.command.inputs for job in context.request.jobs]
        with tarfile.open(fileobj=file) as tar:
            assert [tar.extractfile(job["card"]).read() for job in inputs] == [
                b"a/card",
                b"b/card",
                b"a/card",
            ]
            assert sum(member.isfile() for member in tar) == 6
    assert list(inputs[0]) == ["card", "lib", "1.dat", "2.dat", "bin/run.sh"]
    with pytest.raises(Refuse, match="has two files named card"):
        read_jdl(tmp_path, "Executable = x; InputSandbox = */card")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('A = "a"\nB = 1;', "line 2, column 8: a ';' is missing after this value of A."),
        ("A = 1\n\n  B = 1;", "line 3, column 1: a ';' is missing after this value of A."),
        ("A = {a}\nB = 1;", "line 2, column 8: a ';' is missing"),
        ("  A = ;", "line 2, column 5: A has no value."),
        ("A =\nB = 1;", "line 2, column 3: A has no value."),
        ("A =", "line 2, column 3: A has no value."),
        ("A b = 1", "line 2, column 1: '=' and a value must follow A."),
        ("A: 1", "line 2, column 1: '=' and a value must follow A."),
        ('A = "a;', "line 2, column 5: this quote mark is never closed."),
        ('A = "a;\nB = "b";', "line 2, column 5: the text that begins here ends only on line 3."),
        ('A = "say \\"hi\\"";', "a backslash does not escape a quote mark"),
        ("A = {a, b;\nB = 1", "line 2, column 5: this '{' is never closed."),
        ('A = {"a" "b"}', "line 2, column 9: a ',' is missing"),
        ("A = {a,,b}", "line 2, column 8: ',' is not expected here."),
        (
            "A = \N{LEFT DOUBLE QUOTATION MARK}a\N{RIGHT DOUBLE QUOTATION MARK}",
            "column 5: . is a typographic",
        ),
        ("A = 1; ]", "line 2, column 8: ']' is not expected here."),
        ("A = a\0", "line 2, column 6: the control character"),
        ('Executable = ""', "line 2, column 1: Executable cannot be empty."),
        ("Arguments = {a}", "Arguments must be one text, not a list."),
        ("CPUTime = 60*60", r"CPUTime must be a whole number, not '60\*60'."),
        ("CPUTime = 3600.0", "CPUTime must be a whole number"),
        ("CPUTime = 99", "CPUTime must be from 100 to 500000, not 99."),
        (
            "Parameters = {10, 11}; Priority = %s",
            r"column 24: Priority must be from 0 to 10, not 11. \(job 2\)",
        ),
        ("NumberOfProcessors = 1025", "must be from 1 to 1024"),
        ("MinNumberOfProcessors = 4; MaxNumberOfProcessors = 2", "above the maximum of 2"),
        ("JobType = Hospital", "JobType must be one of User, Test, not Hospital."),
        ("Tags = {a, {b}}", "Tags must be a plain list"),
        ('Tags = "a b"', "Tags holds 'a b'"),
        ("ExecutionEnvironment = {A}", "holds 'A', which is not NAME=value."),
        ("InputData = {" + "/a," * 500 + "}", "InputData is over the limit of 499 files."),
        ("Sites = T2_XX_Z", "line 2, column 1: Sites is refused: T2_XX_Z .* is not a known site."),
        ("BannedSites = T2_XX_Z", "BannedSites is refused: T2_XX_Z"),
        ("Site = T2_XX_A; BannedSites = {T2_XX_A, T2_XX_B}", "Site names only sites that the job also bans."),
        ("Owner = somebody.else", "Owner is 'somebody.else', but the submitter's is"),
        ("OwnerGroup = prod", "OwnerGroup is 'prod', but the submitter's is none."),
        ("Parameters = 100001", "Parameters gives 100001 jobs, over the limit of 100000."),
        ("Parameters = " + "9" * 5000, "Parameters must be a whole number"),
        ("A = " + "{" * 100_000, "over the limit of 20 levels of brackets."),
        ("A = 1;" * 2000, "over the limit of 1000 statements."),
        ("Parameters = {" + "x" * 10**6 + "}; A = " + "%s" * 10**5, "over the limit of 50 MB"),
        ("Parameters = 10000; A = " + "x" * 10**5, "over the limit of 50 MB"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_say_where_and_what(tmp_path, text, message):
    with pytest.raises(Refuse, match=message) as refusal:
        read_jdl(tmp_path, f"Executable = x;\n{text}", settings_with())
    assert re.match(r"job\.jdl: line \d+, column \d+: ", str(refusal.value))


def test_the_submitters_own_names_and_a_sites_own_bounds_are_accepted(tmp_path):
    user = getpass.getuser()
    jdl = {"priority_bounds": [0, 99], "job_types": ["Merge"]}
    settings = convert({"access": {"groups": {user: ["prod"]}}, "jdl": jdl}, Settings)
    text = (
        f"Executable = x; Owner = {user}; OwnerGroup = prod; Priority = 99; JobType = Merge; JobGroup = scans"
    )
    request = read_jdl(tmp_path, text, settings)
    assert (request.jobs[0].resources.priority, request.ads, request.warnings) == (
        99,
        {"JobGroup": "scans"},
        (),
    )


def test_a_task_may_have_as_many_jobs_as_any_other(tmp_path):
    jobs = read_jdl(tmp_path, "Executable = x; Arguments = %n-%s; Parameters = 10000; ParameterStep = 1").jobs
    assert [(job.id, job.command.arguments) for job in jobs[::9999]] == [
        ("1", "0000-1"),
        ("10000", "9999-10000"),
    ]


def test_a_file_as_windows_saves_it_gives_the_same_jobs(tmp_path):
    text = '# note\nExecutable = x;\n\nParameters = {\n a,\n # b,\n "c"\n};\nArguments = %s\n'
    saved = b"\xef\xbb\xbf" + text.replace("\n", " \t\r\n").encode()
    assert read_jdl(tmp_path, saved, name="JOB.JDL.txt").jobs == read_jdl(tmp_path, text).jobs


_TEXT = st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters='"'), max_size=12)
_VALUE = st.recursive(_TEXT, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=8)


@given(st.dictionaries(st.text("Az09_.", min_size=1, max_size=4), _VALUE, max_size=4))
def test_whatever_is_quoted_reads_back_exactly(attributes):
    def written(value):
        return f'"{value}"' if isinstance(value, str) else "{" + ", ".join(map(written, value)) + "}"

    assert (
        values(";\n".join(f"{name} = {written(value)}" for name, value in attributes.items())) == attributes
    )


_PIECES = [
    *'[]{};,="#\n\\ %*.-~/\r\t\f\u2028é',
    "//",
    "/*",
    "*/",
    "%s",
    "%n",
    "%j",
    "%(A)s",
    "1e308",
    "9" * 30,
]
_PIECES += [
    "Parameters",
    "Parameters.A",
    "ParameterFactor",
    "InputSandbox",
    "Site",
    "Executable",
    "\ufeff",
    "{}",
]


def mutated(text, chance):
    for _ in range(chance.randint(1, 4)):
        start = chance.randrange(len(text) + 1)
        end = start + chance.choice([0, 0, 1, 5])
        copied = text[chance.randrange(len(text) + 1) :][: chance.randrange(40)]
        text = text[:start] + chance.choice([chance.choice(_PIECES)] * 3 + [copied, ""]) + text[end:]
    return text


def test_fuzzing_gives_jobs_or_a_refusal_with_its_place(tmp_path):
    chance = random.Random(5)
    # Without its input files, so that no mutation can point at a folder of this machine.
    seeds = [case["jdl"] for case in VECTORS] + [EXAMPLE.read_text().replace("InputSandbox", "OutputSandbox")]
    reader = JdlFormat(Services(Settings(limits=LimitSettings(max_jobs=30)), offline=True))
    artifacts = FolderStore(tmp_path).of("fuzz")
    accepted = 0
    for _ in range(4000):
        text = mutated(chance.choice(seeds), chance).replace("InputSandbox", "Tags")
        try:
            accepted += bool(
                reader.read(TaskFile(tmp_path / "job.jdl", text, Submitter(name="a"), 0, artifacts)).jobs
            )
        except Refuse as refusal:
            assert re.match(r"job\.jdl: line [1-9]\d*, column [1-9]\d*: ", str(refusal)), text
    assert 400 < accepted < 3500


@pytest.mark.parametrize(
    "piece",
    [
        "/*",
        "/* ",
        "[",
        "a[",
        "a{",
        '"',
        'a"',
        " ",
        "\n",
        "\n ",
        "a\n",
        "\n#",
        "%(",
        "%(a",
        "a,",
        "a\n" + " " * 999,
    ],
)
@pytest.mark.parametrize("start", ["", "A = ", "A = {", "Parameters = 2; A = x"])
@pytest.mark.timeout(120)
@pytest.mark.slow
def test_long_runs_of_one_thing_do_not_hang_the_parser(tmp_path, start, piece):
    try:
        assert read_jdl(tmp_path, f"Executable = x; {start}{piece * (100_000 // len(piece))}").jobs
    except Refuse as refusal:
        assert len(str(refusal)) < 500
