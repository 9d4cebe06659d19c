"""Which machine runs the Redis of a home, and the files by which commands and the supervisor agree.

A home may be on a disk that several login nodes share, where a lock may count only on its own node. So locks
order the processes of one machine, and the claim, a file that is created exclusively, orders the machines.
"""

import fcntl
import os
import secrets
import shutil
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import IO

from worker.errors import Fail
from worker.model.base import Frozen, dump, load, replace
from worker.stack.children import write_private

_SOCKETS = "/tmp"
"""Not the home or TMPDIR: those may be on a disk without sockets, too long a path, or deleted at logout."""


class Claim(Frozen, frozen=True):
    host: str
    folder: str = ""
    """The private folder of Redis's socket, on that host."""
    digest: str = ""
    """Stands for the settings with which the supervisor was started."""
    pid: int = 0
    """The supervisor's."""

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def socket_path(self) -> Path:
        return Path(self.folder, "redis.sock")

    @property
    def redis_url(self) -> str:
        return f"unix://{self.socket_path}"

    def has_folder(self) -> bool:
        """Whether the folder is ours alone. Once /tmp has been emptied, another user can take its name."""
        try:
            found = os.lstat(self.folder)
        except OSError:
            return False
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077

    def make_folder(self) -> bool:
        with suppress(FileExistsError):
            os.mkdir(self.folder, 0o700)
        return self.has_folder()


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "background.log"
        self.caught_up = path / "caught-up"
        """Exists while a worker runs that has brought the tasks up to date."""
        self.down = path / "down"
        """`taskworker down` makes it, on any machine. It stays until the next start."""
        self._claim = path / "claim.json"

    def stack_lock(self) -> IO[str]:
        """Open the lock that the supervisor and its Redis hold while either lives."""
        return (self.path / "stack.lock").open("a+")

    def guests_lock(self) -> IO[str]:
        """Open the lock that commands share. The supervisor takes it alone before it stops by itself."""
        return (self.path / "guests.lock").open("a+")

    def has(self, file: Path) -> bool:
        """Read the folder anew, since NFS remembers for a minute that a file was missing."""
        return file.name in os.listdir(self.path)

    def claim(self) -> Claim | None:
        try:
            content = self._claim.read_bytes() if self.has(self._claim) else None
        except FileNotFoundError:
            return None
        try:
            return None if content is None else load(content, Claim)
        except ValueError:  # it is being written, or its machine crashed at that moment
            return Claim("an unknown machine")

    def claim_here(self, digest: str) -> Claim | None:
        """Claim the home for this machine, or return None if another has. This needs the stack's lock."""
        new = Claim(socket.gethostname(), f"{_SOCKETS}/taskworker-{secrets.token_hex(8)}", digest)
        with suppress(FileExistsError):
            file = self._claim.open("xb")
            try:
                with file:
                    file.write(dump(new))
            except OSError:  # the quota is used up, and an empty claim would lock out every machine
                self._claim.unlink()
                raise
        old = self.claim()
        if not (old and old.is_here):
            return None
        # The socket keeps its path if it can, so that commands which are waiting find it again.
        claim = replace(new, folder=old.folder) if old.make_folder() else new
        if not claim.make_folder():
            raise Fail(f"No private folder for Redis's socket can be made in {_SOCKETS}.")
        self.note(claim)
        return claim

    def note(self, claim: Claim) -> None:
        write_private(self._claim, dump(claim).decode())

    def release(self, claim: Claim) -> None:
        """Let any machine start the next Redis. This needs the stack's lock, and Redis must have ended."""
        self._claim.unlink(missing_ok=True)
        with self.guests_lock() as guests:
            # While a command may still connect, nobody else must be able to take the folder's name.
            if try_lock(guests) and claim.has_folder():
                shutil.rmtree(claim.folder, ignore_errors=True)

    def take_over(self) -> None:
        """Drop the claim of a machine that does not answer, and its locks.

        Redis's files are replaced by copies. If that machine was only frozen, its Redis writes to the old
        ones until its supervisor sees that the claim is gone.
        """
        for file in [path for path in (self.path / "redis").rglob("*") if path.is_file()]:
            with Path(shutil.copy(file, self.path / "copy.partial")).open("ab") as copy:
                os.fsync(copy.fileno())
            os.replace(copy.name, file)
        for lock in (*self.path.glob("*.lock"), *self.path.glob("locks/*")):
            lock.unlink(missing_ok=True)
        self._claim.unlink(missing_ok=True)


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
