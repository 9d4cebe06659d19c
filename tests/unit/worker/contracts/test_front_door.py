"""What plugins are given, what they may declare, and what a worker refuses to start with."""

import ast
import copy
import subprocess
import sys

import pytest

from tests.support.plugins import lay_out
from tests.support.service import ROOT, clean_environment, run_cli
from worker.api import Action, Done, Fail, JobShaper, Resources, Retry, SettingsError, replace
from worker.engine.startup import check_plugins, recurring_actions
from worker.model.states import Command
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.settings.loading import load_settings
from worker.testing import Trial

SUBMIT = list(Settings().chains.submit)
RESUBMIT = list(Settings().chains.resubmit)


def imported_from_worker(folder):
    trees = (ast.parse(path.read_text()) for path in (ROOT / folder).rglob("*.py"))
    found = (node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {module for module in found if module and module.startswith("worker")}


def test_the_sample_imports_only_the_api():
    assert imported_from_worker("tests/sample_plugin") == {"worker.api", "worker.testing"}


def services(**settings):
    return Services(convert(settings, Settings), offline=True)


def test_an_action_is_placed_in_every_chain_that_has_its_anchor():
    chains = services(
        chains={"before": {"DagmanCreator": ["A", "B"]}, "after": {"Splitter": ["C"]}}
    ).settings.chains
    first = SUBMIT.index("Splitter")
    assert chains.of(Command.SUBMIT)[first : first + 6] == (
        "Splitter",
        "C",
        "SiteMatcher",
        "A",
        "B",
        "DagmanCreator",
    )
    assert chains.of(Command.RESUBMIT)[:4] == ("SiteMatcher", "A", "B", "DagmanCreator")
    assert chains.of(Command.KILL) == ("DagmanKiller",)


def without(chain, name):
    return [other for other in chain if other != name]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chains": {"after": {"DagmanResubmitter": ["Uploader"]}}}, "Uploader would never run"),
        (
            {"chains": {"submit": [*SUBMIT, "Uploader"], "resubmit": [*RESUBMIT, "Uploader"]}},
            "must be the last",
        ),
        ({"chains": {"after": {"DagmanKiller": ["CredentialCheck"]}}}, "the kill chain.*never run"),
        ({"chains": {"before": {"Splitter": ["DagmanCreator"]}}}, "must come after Splitter"),
        ({"chains": {"before": {"DataDiscovery": ["Splitter"]}}}, "must come after DataDiscovery"),
        ({"chains": {"resubmit": without(RESUBMIT, "DagmanSubmitter")}}, "needs the submitted DAG"),
        ({"chains": {"submit": without(SUBMIT, "Splitter")}}, "needs the jobs, which no action"),
        ({"chains": {"submit": SUBMIT[:-1], "resubmit": RESUBMIT[:-1]}}, "cannot end a task"),
        ({"chains": {"before": {"Spliter": ["Uploader"]}}}, "chains.before names Spliter"),
        ({"chains": {"after": {"Splitter": ["Uplaoder"]}}}, "Did you mean 'Uploader'"),
        ({"chains": {"also_recurring": ["Expier"]}}, "Did you mean 'Expire'"),
        ({"data": {"catalog": "dsb"}}, "no 'dsb' in taskworker.data_catalogs"),
        ({"front_end": "crabsever"}, "Did you mean 'crabserver'"),
        ({"hooks": {"disabled": ["webhok"]}}, "hooks.disabled names 'webhok'"),
        ({"plugins": {"webhook": {}}}, r"write \[webhook\]"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(settings, message):
    with pytest.raises(SettingsError, match=message):
        check_plugins(services(**settings))


def test_chains_that_can_work_are_accepted():
    check_plugins(services(chains={"submit": SUBMIT[3:]}, plugins={"read_by_itself": {"any": 1}}))


def test_the_recurring_actions_behind_a_guarantee_cannot_be_left_out():
    assert set(recurring_actions(services(chains={"recurring": ["Expire"]}))) == {
        *("Expire", "LookAtSchedds", "Admit", "RenewProxies"),
        *("Reconcile", "TellListeners", "CollectResults", "Deliver", "CatchUp"),
    }


MINE = """
from worker.api import PluginSettings, Positive

class Mine(PluginSettings, frozen=True):
    table = "mine"
    maxSize: Positive = 1
    label: str | None = None
"""


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"MINE__MAXSIZE": "5", "MINE__LABEL": "007"}, "Mine(maxSize=5, label='007')"),
        ({"MINE__MAXSIZE": "0"}, "plugins.mine: maxSize: Expected a whole number >= 1"),
        ({"MINE__SIZE": "5"}, "Did you mean maxSize?"),
        ({"MNIE__LABEL": "x"}, "Did you mean mine?"),
        ({"MINES__LABEL": "x"}, "no plugin reads [plugins.mines]. Did you mean mine?"),
    ],
)
@pytest.mark.slow
def test_declared_settings_are_typed_set_by_variables_and_checked(tmp_path, variables, said):
    code = (
        "import mine, worker.services as s, worker.settings.loading as l, worker.engine.startup as e\n"
        "settings = l.load_settings(); e.check_plugins(s.Services(settings)); print(settings.of(mine.Mine))"
    )
    named = {f"TASKWORKER_PLUGINS__{name}": value for name, value in variables.items()}
    env = clean_environment(**lay_out(tmp_path, MINE, settings={"mine": "Mine"}), **named)
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert said in result.stdout + result.stderr


def test_a_variable_overrides_a_plugins_key_in_whatever_letter_case_the_file_has_it(tmp_path):
    (tmp_path / "settings.toml").write_text(
        '[plugins.mine]\nLabel = "file"\n[plugins.mine.Inner]\nKEY = "file"'
    )
    variables = {"TASKWORKER_PLUGINS__MINE__LABEL": "a", "TASKWORKER_PLUGINS__MINE__INNER__KEY": "b"}
    settings = load_settings(
        variables | {"TASKWORKER_CONFIG": str(tmp_path / "settings.toml")}, with_stack=False
    )
    assert settings.plugins == {"mine": {"Label": "a", "Inner": {"KEY": "b"}}}


def test_our_plugins_keep_their_tables_and_take_any_address_from_a_variable():
    variables = {"TASKWORKER_DATA__RUCIO_URL": "https://rucio.test", "TASKWORKER_JDL__DEFAULT_PRIORITY": "3"}
    settings = load_settings(variables, with_stack=False)
    assert (settings.data.rucio_url, settings.jdl.default_priority) == ("https://rucio.test", 3)


@pytest.mark.parametrize(
    "slip",
    [
        lambda context: context.request.ads.update(Era="D"),
        lambda context: context.request.ads["Runs"].append(3),
        lambda context: context.record.artifacts.setdefault("mine", "x"),
        lambda context: context.record.frontend.clear(),
        lambda context: context.round.spool.pop("x"),
        lambda context: context.settings.plugins["mine"]["sizes"].sort(),
        lambda context: context.settings.schedds.weights.__setitem__("x", 1),
    ],
)
def test_what_an_action_is_given_cannot_be_changed_by_accident(slip):
    class Careless(Action):
        def run(self, context):
            slip(context)
            return Done("")

    trial = Trial(ads={"Runs": [1, 2]}, settings={"plugins": {"mine": {"sizes": [2, 1]}}})
    with pytest.raises(TypeError, match="read-only"):
        trial.run(Careless)


def test_copies_can_be_changed():
    request = Trial(ads={"Runs": [1, 2]}).context().request
    ads = copy.deepcopy(request.ads)
    ads["Runs"].append(3)
    changed = replace(request, ads=request.ads | ads, resources=Resources(cores=2))
    assert (changed.ads, request.ads) == ({"Runs": [1, 2, 3]}, {"Runs": [1, 2]})


SLIPS = """
from worker.api import JobShaper, Listener

class Async(Listener):
    async def hear(self, event): ...

class Deaf(Listener): ...

class Idle(JobShaper):
    def attribute(self, request, asked): ...
"""


def test_an_authors_slips_are_named(tmp_path):
    groups = {
        "listeners": {"a": "Async", "d": "Deaf", "i": "Idle"},
        "shapers": {"i": "Idle"},
        "shaper": {"s": "Idle"},
    }
    said = run_cli("plugins", env=clean_environment(**lay_out(tmp_path, SLIPS, **groups)), check=1)
    for flaw in ("hear is async", "it lacks hear", "does not derive", "none of resources, attributes"):
        assert flaw in said.stdout
    assert "Did you mean taskworker.shapers?" in said.stderr


def test_a_careless_action_or_shaper_harms_no_job_and_is_named():
    class Forgetful(Action):
        def run(self, context):
            context.round_jobs()[1].clear()
            assert len(context.round_jobs()[1]) == 3

    class Broken(JobShaper):
        def attributes(self, request, asked):
            return None

    with pytest.raises(Fail, match=r"Forgetful\.run must return Done"):
        Trial().run(Forgetful)
    with pytest.raises(Retry, match="The plugin Broken failed: TypeError"):
        Trial(Broken).job_ad()


def test_a_name_of_the_api_loads_only_its_own_module():
    code = "import sys; from worker.api import PluginSettings; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], env=clean_environment(), text=True).split()
    assert "worker.settings.base" in loaded
    assert not {"worker.contracts", "worker.client", "structlog", "redis", "classad2"} & set(loaded)
    with pytest.raises(ImportError, match="Nothing"):
        from worker.api import Nothing  # noqa: F401
