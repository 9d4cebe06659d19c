"""Shapers give jobs attributes, resources and bans, and cannot get past the rules."""

import dataclasses

import pytest

from worker.api import Action, Done, Expr, Fail, JobShaper, Refuse, Resources, SiteRequest, replace
from worker.testing import Trial


def shaper(attributes=None, banned=(), **resources):
    class Mine(JobShaper):
        def attributes(self, request, asked):
            return attributes or {}

        def resources(self, request, asked):
            return replace(asked, **resources)

        def banned_sites(self, request, asked):
            return banned

    return Mine


def test_attributes_keep_their_types_and_replace_the_users():
    given = {"Text": 'a "b" $(x) ROOT', "Era": 7, "Tags": ["a", 1.5], "Twice": Expr("2 * RequestMemory")}
    ad = Trial(shaper(given), ads={"era": "mine", "Own": True}).job_ad()
    assert [ad[name] for name in (*given, "Own")] == ['a "b" $(x) ROOT', 7, ["a", 1.5], 4000, True]
    assert "era" not in ad


@pytest.mark.parametrize(
    "attributes",
    [
        *({name: 1} for name in ("RequestMemory", "MaxWallTimeMinsRun", "CRAB_ReqName", "Cmd", "a b")),
        {"DESIRED_SITES": "T2_XX_Gpu"},
        {"Note": "x\nqueue"},
        {"Note": None},
        {"Note": {"a": 1}},
    ],
)
def test_an_attribute_that_breaks_the_rules_is_the_plugins_fault(attributes):
    with pytest.raises(
        Fail, match=f"The plugin Mine cannot give jobs the attribute {next(iter(attributes))}"
    ):
        Trial(shaper(attributes)).job_ad()


def test_resources_are_cut_to_the_limits():
    trial = Trial(shaper(memory_mb=10**6, runtime_min=10**6, cores=2, priority=50))
    ad = trial.job_ad()
    assert (ad["RequestMemory"], ad["MaxWallTimeMinsRun"], ad["RequestCpus"]) == (5000, 2750, 2)
    assert any("Mine asked for more than the limits" in w for w in trial.context().record.warnings)
    for bad in ({"memory_mb": 0}, {"cores": "two"}):
        with pytest.raises(Fail, match="The plugin Mine gave the jobs resources"):
            Trial(shaper(**bad)).job_ad()


def test_a_later_round_keeps_what_its_jobs_were_raised_to():
    class Rerun(Action):
        def run(self, context):
            _, nodes = context.round_jobs()
            raised = {"1": replace(nodes["1"], asked=Resources(memory_mb=900))}
            return dataclasses.replace(Done(""), new_round=(replace(context.round, number=1), raised))

    assert Trial(shaper(memory_mb=600)).run(Rerun).new_round[1]["1"].asked.memory_mb == 900


def test_no_whitelist_lifts_a_ban():
    wanted = SiteRequest(whitelist=("T2_XX_Gpu", "T3_XX_Local"))
    assert Trial(shaper(banned=["T2_*"]), sites=wanted).job_ad()["DESIRED_SITES"] == "T3_XX_Local"
    assert Trial(shaper(whitelist=("T2_US_Demo",))).job_ad()["DESIRED_SITES"] == "T2_US_Demo"
    with pytest.raises(Refuse, match="the plugin Mine keeps these jobs from it"):
        Trial(shaper(banned="*"), sites=wanted).job_ad()
