"""Gives the front end the files of a round, and stops a dry run before anything is submitted."""

from actions.front_end import front_end_of
from worker.api import DAG, LOCAL, Action, Context, Done, End, Settings, Status, TaskRequest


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
