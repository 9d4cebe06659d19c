"""StageoutCheck: finds out before any job runs whether the user can write to the destination."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from actions.runtime.job.failure import STAGE_OUT_FORBIDDEN, TOO_MUCH_OUTPUT, Failure
from actions.stageout_check.writers import Writer, writer_for
from worker.api import CREDENTIALS, Action, Context, Done, Refuse, Settings, TaskRequest
from worker.model.lfn import base_folder, stores_files, through_rucio
from worker.sites.storage import check_site, folder_url


class StageoutCheck(Action):
    makes = ()

    def applies(self, request: TaskRequest, settings: Settings) -> bool:
        return (
            settings.stageout.check
            and settings.stageout.has_storage
            and stores_files(request)
            and request.activity not in settings.sites.run_everywhere_activities
            and not through_rucio(request)  # there it is Rucio that writes
        )

    def run(self, context: Context) -> Done:
        request, settings = context.request, context.settings
        site, folder = str(request.output.destination), base_folder(request)
        check_site(site, settings.stageout)
        url = folder_url(site, folder, settings.stageout)
        proxy = context.services.plugin(CREDENTIALS, settings.credentials.plugin).obtain(request.user).proxy
        writer = writer_for(url, folder, proxy, settings)
        if isinstance(writer, str):
            return Done(f"Writing to {site} was not tested: {writer}.")
        return _test_writing(context, writer, f"{folder} at {site}")


def _test_writing(context: Context, writer: Writer, place: str) -> Done:
    # Use the same name at every try, so that a file left by a crash is removed.
    name = f"crab3check_{hashlib.sha256(context.request.name.encode()).hexdigest()[:16]}.tmp"
    with tempfile.NamedTemporaryFile(prefix="taskworker-") as file:
        file.write(b"CRAB wrote this to see whether it can. It may be deleted.\n")
        file.flush()
        try:
            writer.write(Path(file.name), f".{name}")
            with suppress(Failure):
                writer.remove(name)
            writer.rename(f".{name}", name)
        except Failure as failure:
            _remove_test_file(writer, f".{name}")
            return _explain_write_failure(context, failure, place)
    warnings = []
    if problem := _remove_test_file(writer, name):
        warnings.append(f"The test file {name} may be left in {place}; please delete it. {problem}")
    return Done(f"{context.request.user.name} can write to {place}.", warnings)


def _remove_test_file(writer: Writer, name: str) -> Failure | None:
    try:
        writer.remove(name)
    except Failure as failure:
        return failure
    return None


def _explain_write_failure(context: Context, failure: Failure, place: str) -> Done:
    user = context.request.user.name
    if failure.code == STAGE_OUT_FORBIDDEN:
        raise Refuse(
            f"{user} may not write to {place}. Choose a storageSite and an outLFNDirBase where you have "
            "space, or ask that site for access. A group's folder may need User.voGroup or User.voRole. "
            f"The site's answer: {failure}",
            "cannot_write",
        )
    if failure.code == TOO_MUCH_OUTPUT:
        raise Refuse(
            f"There is no room in {place}. Delete files there, ask that site for more quota, or choose "
            f"another storageSite. The site's answer: {failure}",
            "no_quota",
        )
    warning = (
        f"It could not be tested whether {user} can write to {place}, so the task goes on. If its jobs fail "
        f"in stage-out, try `crab checkwrite`. {failure}"
    )
    return Done(f"Writing to {place} could not be tested.", [warning])
