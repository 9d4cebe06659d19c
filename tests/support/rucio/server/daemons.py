"""Runs Rucio's daemons once, on the work of one test. The mock transfer tool copies no bytes."""

import logging
from types import SimpleNamespace
from unittest.mock import patch

from rucio.core.rule import get_rule
from rucio.daemons.conveyor import finisher, poller, submitter
from rucio.daemons.judge import cleaner, evaluator, injector, repairer

# The judges' own loops begin by waiting a second for their like.
_ALONE = SimpleNamespace(live=lambda **_: (0, 1, logging.log))


def _sifted(module, fetcher, keep, **changes):
    """Let a daemon see only some of the work that it fetches."""
    fetch = getattr(module, fetcher)

    def fetch_some(**arguments):
        work = fetch(**{**arguments, "limit": 100_000, **changes})
        if isinstance(work, dict):
            return {key: item for key, item in work.items() if keep(item)}
        return [item for item in work if keep(item)]

    return patch.object(module, fetcher, fetch_some)


def turn(tag, daemons, files):
    def tagged(*names):
        return any(tag in str(name) for name in names)

    def our_rule(rule_id):
        rule = get_rule(rule_id)
        return tagged(rule["scope"], rule["name"], rule["account"], rule["rse_expression"])

    def our_transfer(request):
        return our_rule(request.rule_id) and (files is None or request.name in files)

    if "cleaner" in daemons:
        with _sifted(cleaner, "get_expired_rules", lambda row: our_rule(row[0])):
            cleaner.run_once({}, _ALONE)
    if "injector" in daemons:
        with _sifted(injector, "get_injected_rules", our_rule):
            injector.run_once({}, _ALONE)
    if "evaluator" in daemons:
        with _sifted(evaluator, "get_updated_dids", lambda did: tagged(did.scope, did.name)):
            evaluator.run_once({}, None, _ALONE)
    if "repairer" in daemons:
        with _sifted(repairer, "get_stuck_rules", our_rule):
            repairer.run_once(paused_rules={}, delta=-1, heartbeat_handler=_ALONE)
    if "conveyor" in daemons:
        with _sifted(submitter, "list_and_mark_transfer_requests_and_source_replicas", our_transfer):
            submitter.submitter(once=True, partition_wait_time=0)
        poller.poller(once=True, partition_wait_time=0, older_than=0)
        finisher.finisher(once=True, partition_wait_time=0)
