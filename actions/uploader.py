"""Gives the front end the files of a round, and stops a dry run before anything is submitted."""

from worker.contracts.actions import Action, Context, Done, End
from worker.contracts.registry import FRONTENDS
from worker.model.request import LOCAL, TaskRequest
from worker.model.states import Status
from worker.settings import Settings


class Uploader(Action):
    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.origin != LOCAL

    def run(self, context: Context) -> Done:
        front_end = context.services.plugin(FRONTENDS, context.request.origin)
        summary = "uploaded the runtime files" if front_end.publish_round(context) else "nothing to upload"
        if context.request.dry_run and not context.record.proceeded:
            return End(f"{summary}; the dry run stops here", status=Status.UPLOADED)
        return Done(summary)
