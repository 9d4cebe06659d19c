"""RucioQuotaCheck: finds out before any job runs whether Rucio will take the task's outputs."""

import math

import msgspec

from plugins.data.rucio_client import ignoring, segment
from plugins.data.web import ErrorReply
from plugins.rucio_outputs.catalogue import Session, ask_for_rule, is_set_up, session_for
from worker.api import Action, Context, Done, Refuse, Retry, Settings, TaskRequest, outputs, quoted

GIB = 2**30
LEAST_GIB = 1
LITTLE_GIB = 10
_NO_CONTAINER = "/FakeDataset/never-made/USER"


class _Usage(msgspec.Struct):
    rse: str
    bytes_remaining: float
    bytes_limit: float


class RucioQuotaCheck(Action):
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return (
            settings.stageout.check
            and is_set_up(settings)
            and outputs.through_rucio(request)
            and request.activity not in settings.sites.run_everywhere_activities
        )

    def run(self, context: Context) -> Done:
        site = outputs.rucio_destination(context.request)
        try:
            with session_for(context.services, context.request) as session:
                _check_scope(session)
                account, usage = session.rucio.account, _usage(session, site)
                _try_rule(session, site, context.settings)
        except Retry as error:
            warning = f"The Rucio quota at {site} could not be checked, so the task goes on. {error}"
            return Done(f"The quota at {site} could not be checked.", [warning])
        if usage is None or not usage.bytes_limit:
            raise Refuse(
                f"The Rucio account {account} has no quota at {site}. Ask that site's data manager for some, "
                "or choose a storageSite that `rucio list-account-usage` shows for the account.",
                "no_quota",
            )
        free = max(usage.bytes_remaining, 0) / GIB
        amount = "no limit" if math.isinf(free) else f"{free:.1f} GiB free"
        state = f"The Rucio account {account} has {amount} at {site}"
        remedy = "Delete rules that you no longer need, or ask that site's data manager for more quota."
        if free <= LEAST_GIB:
            raise Refuse(f"{state}, and a task needs more than {LEAST_GIB} GiB. {remedy}", "no_quota")
        warnings = [f"{state}. Transfers stop when that is used up. {remedy}"] if free <= LITTLE_GIB else []
        return Done(f"{state}.", warnings)


def _check_scope(session: Session) -> None:
    account, scopes = session.rucio.account, []
    with ignoring("ScopeNotFound"):
        scopes = session.rucio.get(f"accounts/{segment(account)}/scopes/", list[str])
    if session.scope not in scopes:
        raise Refuse(
            f"The Rucio account {account} does not own the scope {session.scope}, under which the outputs "
            "would be named. Ask Rucio's operators to make it, or choose another outLFNDirBase.",
            "cannot_write",
        )


def _try_rule(session: Session, site: str, settings: Settings) -> None:
    """Rucio applies its policy before it looks for the container, so this trial leaves nothing behind."""
    try:
        with ignoring(
            "DataIdentifierNotFound", "InsufficientAccountLimit"
        ):  # `run` explains a lack of quota.
            ask_for_rule(session, _NO_CONTAINER, site, settings)
    except ErrorReply as error:
        if error.kind != "AccessDenied":  # For a rule, Rucio sends this with the status 500.
            raise
        raise Refuse(
            f"Rucio would deny the rule that brings the outputs to {site}: {error.words}. "
            "Choose another storageSite, or ask Rucio's operators.",
            "cannot_write",
        ) from None


def _usage(session: Session, site: str) -> _Usage | None:
    path = f"accounts/{segment(session.rucio.account)}/usage/local/{segment(site)}"
    try:
        return next(
            (usage for usage in session.rucio.unbounded_rows(path, _Usage) if usage.rse == site), None
        )
    except ErrorReply as error:
        if error.kind != "RSENotFound":
            raise
        raise Refuse(
            f"storageSite {quoted(site)} is not known to Rucio. `rucio list-rses` shows the names."
        ) from None
