"""What the wrapper must know of where outputs go."""

from worker.api import Context, Refuse, quoted, replace
from worker.contracts.registry import DELIVERIES
from worker.model.lfn import rucio_destination, task_folder, temporary_folder, through_rucio
from worker.model.reported_files import keepers_artifact
from worker.sites.storage import check_site, folder_url, temporary_places


def destination(context: Context, outputs: list[str]) -> dict[str, object] | None:
    request, settings = context.request, context.settings.stageout
    output = request.output
    if not output.destination or not (outputs or output.save_logs):
        return None
    if not settings.has_storage:
        # Only a first round is refused. A later round returns its outputs through the schedd, like the first.
        if not context.settings.uses_local_pool and not context.round.number:
            raise Refuse(
                f"storageSite {quoted(output.destination)} cannot be served, because this TaskWorker is set "
                "up with no storage sites. Its operator can add them in stageout.endpoints or "
                "stageout.siteconf. Without a storageSite, outputs come back for `taskworker getoutput`."
            )
        warning = (
            f"Nothing is sent to {output.destination}, because this TaskWorker is set up with no storage "
            "sites. Outputs and logs come back through the schedd; `taskworker getoutput` fetches them."
        )
        context.task.update(lambda record: record.with_warnings([warning]))
        return None
    lfn = task_folder(request, outputs)
    where: dict[str, object]
    if through_rucio(request):
        where = {"url": None, "temporary": _temporary_storage(context, rucio_destination(request))}
    else:
        check_site(output.destination, settings)
        where = {"url": folder_url(output.destination, lfn, settings), "temporary": None}
    return {
        "site": output.destination,
        "lfn": lfn,
        **where,
        "save_logs": output.save_logs,
        "command": settings.command,
        "rename_command": settings.rename_command,
        "remove_command": settings.remove_command,
        "timeout_s": settings.timeout_s,
        "stall_s": settings.stall_s,
        "retries": settings.retries,
        "retry_pause_s": settings.retry_pause_s,
        "token_domains": settings.token_domains,
    }


def _temporary_storage(context: Context, site: str) -> dict[str, object]:
    request = context.request
    deliveries = context.services.hooks(DELIVERIES).values()
    if not any(delivery.moves_files and delivery.applies(request) for delivery in deliveries):
        raise Refuse(
            f"outLFNDirBase {quoted(request.output.lfn_base or '')} asks for transfers by Rucio, "
            "for which this TaskWorker is not set up. Choose a folder outside the rucio area."
        )
    lfn = temporary_folder(request)
    places = temporary_places(site, lfn, context.settings.stageout)
    # Stored with the round, because the jobs' reports are checked against it even if the settings change.
    temporary_sites = {name: temporary_site for name, (temporary_site, _) in places.items()}
    noted = {keepers_artifact(context.round.number): context.artifacts.save(temporary_sites)}
    context.task.update(lambda record: replace(record, artifacts={**record.artifacts, **noted}))
    jobs = context.histories().values() if context.round.number else ()
    return {
        "lfn": lfn,
        "places": places,
        # These jobs have succeeded before, so Rucio may have registered their files. They need new names.
        "again": [
            job.id
            for job in jobs
            if any(attempt.exit_code == 0 for _, node in job.parts for attempt in node.attempts)
        ],
    }
