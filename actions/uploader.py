"""Uploader: gives the task's front end the files of a round, and stops a dry run before the submission."""

from worker.api import DAG, LOCAL, Action, Context, Done, End, FrontEnd, Settings, Status, TaskRequest
from worker.contracts.registry import FRONTENDS


def front_end_of(context: Context) -> FrontEnd | None:
    origin = context.request.origin
    return None if origin == LOCAL else context.services.plugin(FRONTENDS, origin)


class Uploader(Action):
    needs = (DAG,)
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return request.origin != LOCAL or request.dry_run

    def run(self, context: Context) -> Done:
        request = context.request
        front_end = front_end_of(context)
        done = front_end.publish_round(context) if front_end else Done("Nothing to upload.")
        if request.dry_run and not context.record.proceeded:
            summary = f"{done.summary} The dry run stops here."
            return End(summary, done.warnings, done.artifacts, change=done.change, status=Status.UPLOADED)
        return done
