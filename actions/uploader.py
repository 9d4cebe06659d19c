"""Gives the front end the files of a round, and stops a dry run before anything is submitted."""

from worker.contracts.actions import Action, Context, Done, End
from worker.contracts.registry import FRONTENDS
from worker.model.request import LOCAL, TaskRequest
from worker.model.states import Status
from worker.settings import Settings


class Uploader(Action):
    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.origin != LOCAL or request.dry_run

    def run(self, context: Context) -> Done:
        request = context.request
        done = Done("Nothing to upload.")
        if request.origin != LOCAL:
            done = context.services.plugin(FRONTENDS, request.origin).publish_round(context)
        if request.dry_run and not context.record.proceeded:
            summary = f"{done.summary} The dry run stops here."
            return End(summary, done.warnings, done.artifacts, change=done.change, status=Status.UPLOADED)
        return done
