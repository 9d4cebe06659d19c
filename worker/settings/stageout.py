"""The job wrapper and where outputs go."""

import re
from pathlib import PurePosixPath

from worker.settings.base import Count, NonNegative, Positive, Seconds, Section

WEBDAV_SCHEMES = ("davs://", "https://", "dav://", "http://")


class StageOutSettings(Section, frozen=True):
    """The job wrapper and where outputs go."""

    endpoints: dict[str, str] = {}
    """For each storage site, the URL that goes before an LFN. With neither this nor `siteconf`, a task with a
    `storageSite` is refused, except on the local pool."""
    siteconf: str | None = None
    """A copy of SITECONF on the workers. Its storage.json files serve sites that `endpoints` lacks."""
    protocol: str = "WebDAV"
    """The protocol to take from storage.json."""
    command: tuple[str, ...] = ()
    """A command that copies one file on the execute node, with {source} and {destination} in its arguments.
    It must create folders, overwrite, and fail unless the copy is whole. By default the wrapper uses
    WebDAV."""
    rename_command: tuple[str, ...] = ()
    """Renames {source} to {destination} at the site, and fails if there is no such file. Needed with
    `command`."""
    remove_command: tuple[str, ...] = ()
    """Removes {destination} at the site. Needed with `command`."""
    timeout_s: Seconds = 3600
    """The time limit for one try to copy one file. A transfer that takes longer is not tried again."""
    retries: Count = 2
    """How often a transfer is retried after a transient error."""
    retry_pause_s: NonNegative = 60
    """The pause before each of those retries."""
    failure_limit: Count = 10
    """Once the outputs of this many jobs in a row could not be stored, their task starts no more jobs until
    it is resubmitted. 0 switches this off."""
    max_log_kb: Positive = 2048
    """Size of a job's log. Of a longer one, the first quarter and the end are kept."""
    max_returned_mb: Positive = 500
    """The total size of one job's outputs that may come back through the schedd."""
    max_spooled_mb: Positive = 5000
    """The total size of such outputs that one round of a chained task or a merge may send to its jobs."""
    cms_setup: tuple[str, ...] = (
        "$VO_CMS_SW_DIR/cmsset_default.sh",
        "$OSG_APP/cmssoft/cms/cmsset_default.sh",
        "$CVMFS/cms.cern.ch/cmsset_default.sh",
        "/cvmfs/cms.cern.ch/cmsset_default.sh",
    )
    """Scripts that provide scram on an execute node. The first that exists is used."""
    stall_s: Seconds = 600
    """How long a WebDAV transfer may stand still before that try is given up."""
    token_domains: tuple[str, ...] = ()
    """Domains, such as disks.example.org, to which a job's token may follow a redirect. Without an entry it
    goes only to the host in the site's URL."""
    rucio_only_sites: tuple[str, ...] = ()
    """Sites that take users' files only through Rucio. Tasks that would write there directly are refused."""
    check: bool = True
    """Whether a new task is refused if its user cannot write to the destination, or has no quota there."""
    check_stall_s: Seconds = 30
    """How long that check waits for the site. After that the task goes on, with a warning."""
    temporary_sites: dict[str, str] = {}
    """For outputs through Rucio: for each site where jobs run, the storage site that holds their files until
    Rucio has copied them. By default that is the site itself or its `_Disk`. A site that has neither uses the
    entry `*`, or else the destination."""
    transfer_interval_s: Seconds = 120
    """How often Rucio is asked about a job's files."""
    transfer_days: NonNegative = 21
    """A job whose files Rucio has not delivered by then fails. Sites purge their temporary storage."""
    rule_days: Seconds = 365
    """The lifetime of a rule on outputs, where Rucio's policy demands one. Then the files may go."""
    folders: tuple[str, ...] = ()
    """On a shared service: the folders within which a `storageSite` may lie, such as /data/{user}. By default
    none may. On the pool that `up` starts: the folders to which jobs can write."""

    def __post_init__(self) -> None:
        for folder in self.folders:
            if not folder.startswith("/") or not folder.strip("/") or ".." in folder.split("/"):
                raise ValueError(f"folders holds {folder!r}, which is no full path such as /data/{{user}}")
        both = ("{source}", "{destination}")
        for name, placeholders in {
            "command": both,
            "rename_command": both,
            "remove_command": both[1:],
        }.items():
            words = " ".join(getattr(self, name))
            if words and not all(placeholder in words for placeholder in placeholders):
                raise ValueError(f"{name} must hold {' and '.join(placeholders)}")
        if self.command and not (self.rename_command and self.remove_command):
            raise ValueError(
                "command needs rename_command and remove_command, such as "
                '["gfal-rename", "{source}", "{destination}"] and ["gfal-rm", "{destination}"], '
                "because a file gets its name only when it is whole"
            )
        for domain in self.token_domains:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", domain):
                raise ValueError(f"token_domains holds {domain!r}, which is no name such as example.org")
        for site, url in self.endpoints.items():
            if not self.command and not url.startswith(WEBDAV_SCHEMES):
                raise ValueError(f"the endpoint of {site} is no WebDAV URL, so it needs a command")

    def folders_of(self, login: str) -> list[PurePosixPath]:
        is_plain = re.fullmatch(r"\w[\w.@-]*", login)
        return [PurePosixPath(folder.replace("{user}", login)) for folder in self.folders if is_plain]

    @property
    def has_storage(self) -> bool:
        return bool(self.endpoints or self.siteconf)
