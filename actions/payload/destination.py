"""What the wrapper must know of where outputs go."""

from actions.payload.storage import check_site, folder_url
from worker.api import Context
from worker.model.lfn import task_folder


def destination(context: Context, outputs: list[str]) -> dict[str, object] | None:
    output, settings = context.request.output, context.settings.stageout
    if not output.destination or not (outputs or output.save_logs):
        return None
    if not settings.endpoints and not settings.siteconf:
        warning = (
            f"Nothing is sent to {output.destination}, because this TaskWorker is set up with no storage "
            "sites. Outputs and logs come back through the schedd; `taskworker getoutput` fetches them."
        )
        context.task.update(lambda record: record.with_warnings([warning]))
        return None
    check_site(output.destination, settings)
    lfn = task_folder(context.request, outputs)
    return {
        "site": output.destination,
        "lfn": lfn,
        "url": folder_url(output.destination, lfn, settings),
        "save_logs": output.save_logs,
        "command": settings.command,
        "remove_command": settings.remove_command,
        "timeout_s": settings.timeout_s,
        "stall_s": settings.stall_s,
        "retries": settings.retries,
        "retry_pause_s": settings.retry_pause_s,
        "token_domains": settings.token_domains,
    }
