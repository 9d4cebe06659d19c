"""A refusal shows a user's text as it was written."""

import pytest

TEXTS = ("é", "l'été", "C:\\new")


@pytest.mark.parametrize("text", TEXTS)
def test_refusals_quote_text_as_it_was_written(desk, text):
    file = desk.file("a")
    for override in (
        "General.requestName=",
        "JobType.inputFiles=",
        "JobType.pluginName=",
        "JobType.scramArch=",
        "Data.splitting=",
        "Data.runRange=",
        "Site.whitelist=",
        "Debug.extraJDL=",
    ):
        assert text in desk("plan", file, override + text, status=2).err, override
    assert text in desk("status", text, status=2).err
    assert text in desk("kill", desk.submit("a"), "--jobids", text, status=2).err
    assert "'a\\nb\\x1b'" in desk("status", "a\nb\x1b", status=2).err
