"""Every call to a schedd or a collector goes through here, and has a deadline."""

import fcntl
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, cast

from worker.condor.dags import BY_US
from worker.condor.processes import CallFailed, Helper, Helpers
from worker.condor.writer import all_of, any_of, equals, literal
from worker.contracts.condor import History, ScheddStats, Submission
from worker.errors import Busy, Fail, Retry, printable
from worker.model.ads import Ad, Expr, Value
from worker.settings import Settings

T = TypeVar("T")

HERE = "/proc/self/cwd"
"""The initialdir of a DAG job: the helper's working folder, which the gateway sets for each call.

HTCondor retrieves a job's files into its initialdir, on whichever host asks.
"""

SLOW_FAILURE_S = 15
"""The bindings give up on a frozen schedd after 20 s, which may be before our deadline."""
SLOT_WAIT_S = 1
MAX_PROBLEM = 1000
_LEFT_AS_IT_ENDED = (
    'CRAB_DAGType =?= "Job" || isUndefined(CRAB_DAGType) && unparse(LeaveJobInQueue) =?= "false"'
)
"""A history is in the order in which jobs left the queue. A DAG, or any spooled job, may stay for weeks after
its end, so its time says nothing of the ads before it. Our nodes stay for half an hour at most."""


class ScheddError(Retry):
    def __init__(
        self, schedd: str, call: str, problem: str, *, silent: bool = False, timed_out: bool = False
    ) -> None:
        # The schedd's reason for a refusal can quote a user's text.
        shown = printable(problem[:MAX_PROBLEM])
        super().__init__(f"{call} at schedd {schedd} failed: {shown}", schedd=schedd)
        self.silent = silent
        self.timed_out = timed_out
        self.missing_file = "(errno 2)" in problem


class Gateway:
    """Schedds are named as the collector names them. Failures raise ScheddError, which is a Retry."""

    def __init__(
        self, settings: Settings, stats: Callable[[], ScheddStats], location_of: Callable[[str], Ad | None]
    ) -> None:
        """`stats` and `location_of` are called late, so that a call to a collector needs no Redis."""
        self._stats = stats
        self._location_of = location_of
        self._settings = settings.schedds
        self._collector = settings.collector
        self._locks = settings.home_path / "locks"
        self._calls_per_schedd = max(1, settings.engine.processes - 1)
        self._helpers = Helpers(settings.condor_config, settings.fetched_tokens)
        self.rationed = False
        """Whether `_slot` limits the parallel calls to one schedd. True in the processes that run steps."""

    def query(
        self, schedd: str, constraint: Expr, projection: Sequence[str], *, even_if_silent: bool = False
    ) -> list[Ad]:
        """Return job ads with their values evaluated."""
        arguments = (self._ours(constraint), list(projection))
        return cast(list[Ad], self._call(schedd, "query", arguments, even_if_silent=even_if_silent))

    def query_each(
        self, schedds: Sequence[str], constraint: Expr, projection: Sequence[str]
    ) -> dict[str, list[Ad] | Retry]:
        """Query the schedds in parallel, because each one scans its whole queue for the answer."""

        def ask(schedd: str) -> list[Ad] | Retry:
            try:
                return self.query(schedd, constraint, projection)
            except ScheddError as error:
                return error

        return dict(zip(schedds, self._helpers.side_by_side(ask, schedds), strict=True))

    def history(self, schedd: str, constraint: Expr, projection: Sequence[str], since: float) -> History:
        older = f"EnteredCurrentStatus < {int(since)} && ({_LEFT_AS_IT_ENDED})"
        ads, is_whole = self._call(schedd, "history", (self._ours(constraint), list(projection), older))
        history = History(ads)
        history.is_whole = is_whole
        return history

    def remove(self, schedd: str, constraint: Expr, reason: str) -> int:
        return cast(int, self._call(schedd, "remove", (self._ours(constraint), f"{reason} {BY_US}")))

    def restart(self, schedd: str, constraint: Expr) -> None:
        """Stop running jobs gently, and leave them in the queue to start again."""
        self._call(schedd, "restart", (self._ours(constraint),))

    def edit(self, schedd: str, constraint: Expr, attribute: str, value: Value) -> None:
        """Set an attribute in whichever jobs match, if any."""
        self._call(schedd, "edit", (self._ours(constraint), attribute, literal(value, attribute)))

    def fetch(
        self,
        schedd: str,
        constraint: Expr,
        files: Sequence[str],
        folder: Path,
        deadline_s: float | None = None,
    ) -> None:
        """Copy files from one job's spool folder. They arrive under their base names; missing ones do not."""
        deadline_s = deadline_s or self._settings.transfer_deadline_s
        with tempfile.TemporaryDirectory(dir=folder) as landing:
            try:
                self._call(
                    schedd, "fetch", (self._ours(constraint), literal(",".join(files)), landing), deadline_s
                )
            except ScheddError as error:
                if not error.missing_file:
                    raise
            else:
                for file in Path(landing).iterdir():
                    file.replace(folder / file.name)
                return
        if len(files) > 1:
            self.fetch(schedd, constraint, files[: len(files) // 2], folder, deadline_s)
            self.fetch(schedd, constraint, files[len(files) // 2 :], folder, deadline_s)

    def peek(self, schedd: str, job: str, ending: str, max_bytes: int) -> bytes:
        """Return, from its execute node, the output file of a running job whose name has this ending."""
        # Shorter than the call's deadline, so that a hung execute node does not make its schedd count as
        # silent.
        timeout_s = min(self._settings.call_deadline_s, SLOW_FAILURE_S) * 2 / 3
        return cast(bytes, self._call(schedd, "peek", (job, ending, max_bytes, timeout_s)))

    def refresh_proxy(self, schedd: str, cluster: int, proxy: Path) -> None:
        self._call(schedd, "refresh_proxy", (cluster, str(proxy)))

    @contextmanager
    def submit(self, schedd: str, description: str, folder: Path) -> Iterator[Submission]:
        """Queue a job whose files are in `folder`, held for spooling."""
        # The deadline grows with the size, so that a small DAG does not wait long for a silent schedd.
        size_mb = sum(file.stat().st_size for file in folder.rglob("*")) >> 20
        spool_deadline_s = self._settings.call_deadline_s + min(
            3 * size_mb, self._settings.transfer_deadline_s
        )
        with self._slot(schedd), self._helpers.borrowed() as helper:
            location = self._locate(schedd, "submit")
            cluster = self._ask(helper, schedd, "submit", (location, description, str(folder)), None)
            ours = (location, self._ours(equals("ClusterId", cluster)), ["ClusterId"])
            if self._settings.owners and not self._ask(helper, schedd, "query", ours, None):
                # Polls would take it for lost while it runs. Without its files it never starts.
                theirs = (location, f"ClusterId == {cluster}", "Its Owner is not the expected one")
                self._ask(helper, schedd, "remove", theirs, None)
                raise Fail(
                    f"Schedd {schedd} gives our jobs another Owner than {', '.join(self._settings.owners)}. "
                    "Put the one that `condor_q -af Owner` shows for your jobs in the setting schedds.owners."
                )
            yield Submission(
                cluster, lambda: self._ask(helper, schedd, "spool", (location, cluster), spool_deadline_s)
            )

    def with_collector(self, function: Callable[..., T], *arguments: Any, collector: str | None = None) -> T:
        """Return `function(htcondor2.Collector, *arguments)`, run in the helper.

        The function must be defined at the top of a module, and its arguments and result must be picklable.
        """
        collector = collector or self._collector
        if not collector:
            raise Fail("No collector is named and no local pool is running; `taskworker up` starts one.")
        try:
            with self._helpers.borrowed() as helper:
                call = (collector, function, arguments)
                return cast(T, helper.call("with_collector", call, self._settings.call_deadline_s))
        except CallFailed as error:
            raise Retry(f"The collector {collector} did not answer: {error}") from None

    def schedd_ads(self, projection: Sequence[str], collector: str | None = None) -> list[Ad]:
        return self.with_collector(_schedd_ads, list(projection), collector=collector)

    def close(self) -> None:
        self._helpers.stop()

    def _ours(self, constraint: Expr) -> str:
        """On a shared schedd, other users can give their jobs the same attributes as ours have."""
        owners = [equals("Owner", owner) for owner in self._settings.owners]
        return (all_of(any_of(*owners), constraint) if owners else constraint).text

    def _call(
        self,
        schedd: str,
        call: str,
        arguments: tuple[Any, ...],
        deadline_s: float | None = None,
        *,
        even_if_silent: bool = False,
    ) -> Any:
        with self._slot(schedd), self._helpers.borrowed() as helper:
            # Checked after the wait for a slot, because the call before ours may have found the schedd
            # silent.
            location = self._locate(schedd, call, even_if_silent)
            return self._ask(helper, schedd, call, (location, *arguments), deadline_s)

    def _locate(self, schedd: str, call: str, even_if_silent: bool = False) -> Ad:
        if not even_if_silent and self._stats().get(schedd).silent:
            raise ScheddError(
                schedd, call, "it is silent, and gets no calls until it answers a poll", silent=True
            )
        location = self._location_of(schedd)
        if location is None:
            raise ScheddError(schedd, call, "the collector does not list it")
        return location

    def _ask(
        self, helper: Helper, schedd: str, call: str, arguments: tuple[Any, ...], deadline_s: float | None
    ) -> Any:
        started = time.monotonic()
        try:
            return helper.call(call, arguments, deadline_s or self._settings.call_deadline_s)
        except CallFailed as failure:
            if "Failed to create job ad" in str(failure):  # the bindings say this, not the schedd
                raise Fail(f"HTCondor cannot use the DAG job's description: {failure}") from None
            # A slow fetch may be due to the task's files. If the schedd is at fault, the next query shows it.
            silent = call != "fetch" and (failure.timed_out or time.monotonic() - started > SLOW_FAILURE_S)
            error = ScheddError(schedd, call, str(failure), silent=silent, timed_out=failure.timed_out)
            if silent:
                self._stats().set_unreachable(schedd, str(error), silent=True)
            raise error from None

    def _slot(self, schedd: str) -> AbstractContextManager[object]:
        """Take one of the host's locks for calls to this schedd, or raise Busy.

        Until a schedd is known to be silent, every call to it hangs. There is one lock fewer than worker
        processes, so that one process stays free for other work.
        """
        if not self.rationed:
            return nullcontext()
        self._locks.mkdir(parents=True, exist_ok=True)
        stem = hashlib.sha1(schedd.encode()).hexdigest()[:12]
        slots = [self._locks / f"{stem}.{n}" for n in range(self._calls_per_schedd)]
        give_up = time.monotonic() + SLOT_WAIT_S
        while time.monotonic() < give_up:
            for slot in slots:
                lock = slot.open("a")
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    lock.close()
                else:
                    return lock
            time.sleep(0.005)
        raise Busy(f"Schedd {schedd} is slow to answer other calls.", seconds=5)


def _schedd_ads(collector: Any, projection: list[str]) -> list[Ad]:
    from worker.condor import helper  # loads the bindings, so only where this runs

    return helper.schedd_ads(collector, projection)
