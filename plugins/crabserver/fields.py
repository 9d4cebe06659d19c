"""The fields of a task record, as crabserver's `GET workflowdb` gives them."""

import re
from typing import Annotated, Any, TypeVar

import msgspec

from worker.api import TASK_NAME, Command, Frozen, Refuse, convert, fields_of, quoted

T = TypeVar("T")
Texts = tuple[str, ...]
Flag = str | bool
"""The letter T or F. Read it with `Submission.flag`, since Python takes either letter for true."""

_USER = r"^[A-Za-z0-9_:]{1,100}\Z"
SANDBOX_NAME = r"^\w[\w.:=-]{0,254}\Z"
"""The server also allows "/", with which a name could lead out of the user's folder."""

NOT_ACTED_ON = frozenset(
    {
        # crabserver's own bookkeeping.
        *("tm_task_status", "tm_task_failure", "tw_name", "tm_submitter_ip_addr"),
        *("tm_start_time", "tm_start_injection", "tm_end_injection"),
        # The server knows its own bucket, and only operators read the debug files.
        *("tm_cache_url", "tm_debug_files"),
        # The server repeats its content in the resubmit_* fields.
        "tm_arguments",
    }
)


class Heading(Frozen, frozen=True, kw_only=True):
    """The few fields that a kill needs. They are read apart, so that no fault in another field blocks it."""

    tm_taskname: str
    tm_task_command: Any = None
    tm_username: Any = None
    tm_schedd: Any = None
    tm_collector: Any = None

    @property
    def user(self) -> str:
        return str(self.tm_username) if re.match(_USER, str(self.tm_username or "")) else "unknown"

    def command(self) -> Command:
        try:
            return Command(str(self.tm_task_command).upper())
        except ValueError:
            given = repr(self.tm_task_command)[:30] if self.tm_task_command else "empty"
            raise Refuse(f"tm_task_command must be SUBMIT, RESUBMIT or KILL, not {given}.") from None


class SplitArgs(Frozen, frozen=True, kw_only=True):
    runs: tuple[str | int, ...] = ()
    lumis: Texts = ()
    files_per_job: int | None = None
    lumis_per_job: int | None = None
    events_per_job: int | None = None
    minutes_per_job: int | None = None
    halt_job_on_file_boundaries: bool = False
    splitOnRun: bool = False


UNIT_FIELDS = {
    "filebased": "files_per_job",
    "lumibased": "lumis_per_job",
    "eventbased": "events_per_job",
    "eventawarelumibased": "events_per_job",
    "automatic": "minutes_per_job",
}
"""The field of SplitArgs that holds unitsPerJob, for each of CRAB's algorithms."""


class Accelerator(Frozen, frozen=True, kw_only=True):
    GPUMemoryMB: int | Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,9}$")] | None = None
    GPUMinimumCapability: str | None = None
    GPUMaximumCapability: str | None = None
    GPURuntime: str | None = None


class UserConfig(Frozen, frozen=True, kw_only=True):
    partialdataset: bool = False
    requireaccelerator: bool = False
    acceleratorparams: Accelerator | None = None
    inputblocks: Texts = ()


class Submission(Frozen, frozen=True, kw_only=True):
    """The fields of a SUBMIT command. A null, like a missing key, takes the default."""

    tm_taskname: str
    tm_username: Annotated[str, msgspec.Meta(pattern=_USER)]
    tm_user_dn: str | None = None
    tm_user_vo: str | None = None
    tm_user_role: str | None = None
    tm_user_group: str | None = None
    tm_activity: str | None = None
    tm_job_type: str = "Analysis"
    tm_job_sw: str | None = None
    tm_job_arch: str | None = None
    tm_job_min_microarch: str | None = None
    tm_user_sandbox: Annotated[str, msgspec.Meta(pattern=SANDBOX_NAME)] | None = None
    tm_scriptexe: str | None = None
    tm_scriptargs: Texts = ()
    tm_extrajdl: Annotated[str, msgspec.Meta(max_length=1000)] | Texts = ()
    tm_input_dataset: str | None = None
    tm_secondary_input_dataset: str | None = None
    tm_use_parent: int = 0
    tm_nonvalid_input_dataset: Flag = False
    tm_dbs_url: str | None = None
    tm_user_files: Texts = ()
    tm_user_infiles: Texts = ()
    tm_primary_dataset: str | None = None
    tm_split_algo: str = "Automatic"
    tm_split_args: SplitArgs = SplitArgs()
    tm_totalunits: float = 0
    tm_generator: str | None = None
    tm_events_per_lumi: int | None = None
    tm_site_whitelist: Texts = ()
    tm_site_blacklist: Texts = ()
    tm_ignore_locality: Flag = False
    tm_ignore_global_blacklist: Flag = False
    tm_maxjobruntime: int = 1250
    tm_maxmemory: int = 2000
    tm_numcores: int = 1
    tm_priority: int = 10
    tm_outfiles: Texts = ()
    tm_tfile_outfiles: Texts = ()
    tm_edm_outfiles: Texts = ()
    tm_transfer_outputs: Flag = True
    tm_save_logs: Flag = False
    tm_asyncdest: str | None = None
    tm_output_lfn: str | None = None
    tm_publication: Flag = False
    tm_publish_name: str | None = None
    tm_publish_dbs_url: str | None = None
    tm_publish_groupname: Flag = False
    tm_fail_limit: int | None = None
    tm_dry_run: Flag = False
    tm_one_event_mode: Flag = False
    tm_schedd: str | None = None
    tm_collector: str | None = None
    tm_DDM_reqid: str | None = None
    tm_user_config: UserConfig = UserConfig()

    def flag(self, field: str) -> bool:
        value = getattr(self, field)
        if isinstance(value, bool):
            return value
        if value.upper() not in ("T", "F"):
            raise Refuse(f'{field} must be "T" or "F", not {quoted(value, 20)}.')
        return bool(value.upper() == "T")


class Resubmission(Frozen, frozen=True, kw_only=True):
    resubmit_jobids: tuple[str | int, ...] = ()
    resubmit_site_whitelist: Texts | None = None
    resubmit_site_blacklist: Texts | None = None
    resubmit_maxjobruntime: int | None = None
    resubmit_maxmemory: int | None = None
    resubmit_priority: int | None = None
    resubmit_publication: int | bool = False
    tm_maxjobruntime: int | None = None
    tm_maxmemory: int | None = None


def read_part(row: dict[str, Any], kind: type[T]) -> T:
    """Return the fields of a record that `kind` has."""
    known, _ = _sort_keys(row, kind)
    return convert(known, kind)


def read_heading(row: dict[str, Any]) -> Heading:
    heading = read_part(row, Heading)
    if not TASK_NAME.fullmatch(heading.tm_taskname):
        raise Refuse("tm_taskname must be 1 to 232 letters, digits, '-', '_' or ':'.")
    return heading


def unknown_fields(row: dict[str, Any]) -> list[str]:
    """Return the names of the fields that are set and that we do not know. A newer server may send such."""
    known = NOT_ACTED_ON.union(fields_of(Heading), fields_of(Resubmission))
    return [name for name in _sort_keys(row, Submission)[1] if name.lower() not in known]


def _sort_keys(table: dict[str, Any], kind: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the entries that `kind` knows, less the nulls, and the names of the others that are set."""
    fields = {name.lower(): inner for name, inner in fields_of(kind).items()}
    known, unknown = {}, []
    for key, value in table.items():
        inner = fields.get(key.lower())
        if inner is None:
            if value and value != "F":
                unknown.append(key)
        elif isinstance(value, dict) and fields_of(inner):
            known[key], below = _sort_keys(value, inner)
            unknown += [f"{key}.{name}" for name in below]
        elif value is not None and value != "":
            known[key] = value
    return known, unknown
