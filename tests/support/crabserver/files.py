"""crabserver's tables of files and of their transfers."""

import re

from tests.support.crabserver.rules import RestError, execution_error, required

OF_A_FILE = (
    "taskname outsize publishdataname appver outtype checksummd5 checksumcksum checksumadler32 outlocation "
    "outtmplocation acquisitionera outdatasetname outlfn events"
)
OF_A_TRANSFER = (
    "id username taskname destination destination_lfn source source_lfn filesize publish job_id "
    "job_retry_count type start_time transfer_state publication_state"
)


class FileTables:
    """The part of `Table` that deals with files."""

    def __init__(self):
        self.files: dict[tuple[str, str], dict] = {}
        """By task and LFN."""
        self.transfers: dict[str, dict] = {}

    def files_of(self, task: str, *types: str) -> dict[str, dict]:
        return {
            lfn: row for (name, lfn), row in self.files.items() if name == task and row["outtype"] in types
        }

    def put_filemetadata(self, login, outfileruns=(), outfilelumis=(), **given):
        if len(outfileruns) != len(outfilelumis):
            raise RestError(400, 302, "The number of runs and the number of lumis lists are different")
        self._check(given, OF_A_FILE)
        if any(abs(given[number]) >= 10**11 for number in ("outsize", "events", "checksumcksum")):
            raise execution_error()
        if len(given["outlfn"]) > 500 or len(given["checksumadler32"]) > 10:
            raise execution_error()
        lumis = {
            int(run): {
                int(lumi): int(n) if n else None for lumi, n in re.findall(r"(\d+)(?::(\d+))?", listed)
            }
            for run, listed in zip(outfileruns, outfilelumis, strict=True)
        }
        row = self.files.setdefault((given["taskname"], given["outlfn"]), given | {"runlumi": lumis})
        row.update(outsize=given["outsize"], outtmplocation=given["outtmplocation"])  # All else stays.
        return []

    def put_fileusertransfers(self, login, **given):
        self._check(given, OF_A_TRANSFER)
        if given["id"] in self.transfers:
            raise RestError(400, 305)
        self.transfers[given["id"]] = given | {"asoworker": None}
        return []

    def post_filetransfers(self, login, **given):
        worker = required(given, "asoworker")
        if required(given, "subresource") == "acquirePublication":
            for row in self.transfers.values():
                ready = (row["transfer_state"], row["publish"], row["publication_state"]) == (
                    "DONE",
                    1,
                    "NEW",
                )
                if ready and row["asoworker"] in (worker, None):
                    row.update(publication_state="ACQUIRED", asoworker=worker)
            return []
        keys, states = (given[name].split(",") for name in ("list_of_ids", "list_of_transfer_state"))
        for key, state in zip(keys, states, strict=True):
            self.transfers.get(key, {}).update(transfer_state=state, asoworker=worker)
        return []

    def _check(self, given: dict, needed: str) -> None:
        for name in needed.split():
            if name not in given:
                raise RestError(400, 302, f"Incorrect '{name}' parameter")
        if given["taskname"] not in self.rows:
            raise RestError(400, 303)
