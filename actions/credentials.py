"""Finds out early whether the user has a usable credential."""

from worker.contracts.actions import Action, Context, Done
from worker.contracts.registry import CREDENTIALS
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.request import TaskRequest
from worker.settings import Settings


class CredentialCheck(Action):
    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return settings.credentials.plugin != "none"

    def run(self, context: Context) -> Done:
        user = context.request.user
        groups = context.services.plugin(CREDENTIALS, context.settings.credentials.plugin).obtain(user).groups
        if not groups:
            raise Refuse(f"{user.name} is in no group.", "no_group")
        return Done(f"Groups: {', '.join(groups)}", change=lambda record: replace(record, groups=groups))
