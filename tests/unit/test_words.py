"""The words that are ours alone stay out of what users and operators are told."""

import re

import click
import pytest
import yaml

from tests.support.service import ROOT
from tests.support.source import modules, strings
from worker.cli.main import taskworker

GLOSSARY = (ROOT / "docs/glossary.md").read_text(encoding="utf-8")
WORDS = re.findall(r"^\| \*\*(\w+)\*\*", GLOSSARY.partition("## In the code")[2], re.MULTILINE)
# Stored fields and the names of settings keep some of these, so they could find their way into a message.
WORDS += ["link", "turn", "news", "reconciler", "look", "seat", "stray", "cursor"]
OURS = re.compile(rf"(?<![\w/.-])({'|'.join(WORDS)})(s|d|ed|ing)?(?![\w/-])", re.IGNORECASE)
ORDINARY = re.compile(r"\b(look(s|ed)? (like|for|up|at)|turn(s|ed)? (a \w+ )?(down|into|off|on))\b", re.I)


def ours_in(text: str) -> list[str]:
    return [found[0] for found in OURS.finditer(ORDINARY.sub("", text))]


def is_prose(text: str) -> bool:
    """Not a name, a path or a key. A single capitalised word may head a column."""
    return " " in text or re.fullmatch(r"[A-Z][a-z]+\.?", text) is not None


def helps(command: click.Command):
    context = click.Context(command)
    yield command.get_help(context)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from helps(command.get_command(context, name))


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("It is left alone until it answers a look.", ["look"]),
        ("Waiting for its turn; no seats; Parked; news", ["turn", "seats", "Parked", "news"]),
        ("The next link made a bundle", ["link", "bundle"]),
        ("A mask looks like this. Raise schedds.look_interval_s. Round 1 of the task has a symlink.", []),
    ],
)
def test_our_words_are_told_from_ordinary_ones(text, found):
    assert ours_in(text) == found


def test_no_message_finding_or_metric_has_a_word_of_ours():
    texts = [(path, text) for path, module in modules() for text in strings(module) if is_prose(text)]
    assert len(texts) > 1000
    assert [(path, text) for path, text in texts if ours_in(text)] == []


def test_no_help_or_alert_has_a_word_of_ours():
    [group] = yaml.safe_load((ROOT / "config/monitoring/alerts.yml").read_text())["groups"]
    texts = [*helps(taskworker), *(rule["annotations"]["summary"] for rule in group["rules"])]
    assert [(ours_in(text), text) for text in texts if ours_in(text)] == []
