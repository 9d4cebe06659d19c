"""What the wrapper needs of pathlib, which takes longer to import than a short job takes to run."""

import errno
import os
import stat

from .light import IO, Any, List, Tuple


class Path(str):
    """Each method does what pathlib's does. `replace` is that of a string, so use `rename`."""

    def __new__(cls, *pieces: str) -> "Path":
        text = os.path.join(*pieces)
        names = "/".join(name for name in text.split("/") if name not in ("", "."))
        return super().__new__(cls, f"/{names}" if text.startswith("/") else names or ".")

    def __truediv__(self, other: str) -> "Path":
        if "/" in other or other in ("", ".") or self in ("/", "."):
            return Path(self, other)
        return str.__new__(Path, f"{self}/{other}")

    @property
    def parts(self) -> Tuple[str, ...]:
        return ("/",) * self.is_absolute() + tuple(name for name in self.split("/") if name not in ("", "."))

    @property
    def name(self) -> str:
        return "" if self == "." else self.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]

    @property
    def parent(self) -> "Path":
        return Path(os.path.dirname(self))

    @property
    def parents(self) -> List["Path"]:
        return [self.parent, *self.parent.parents] if self.name else []

    def is_absolute(self) -> bool:
        return self.startswith("/")

    def relative_to(self, top: "Path") -> "Path":
        if self.parts[: len(top.parts)] != top.parts:
            raise ValueError(f"{self} is not within {top}")
        return Path(".", *self.parts[len(top.parts) :])

    def resolve(self) -> "Path":
        return Path(os.path.realpath(self))

    def stat(self) -> os.stat_result:
        return os.stat(self)

    def _mode(self, follow_symlinks: bool = True) -> int:
        """Unlike os.path, take no file for missing that only cannot be seen."""
        try:
            return os.stat(self, follow_symlinks=follow_symlinks).st_mode
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
        return 0

    def exists(self) -> bool:
        return bool(self._mode())

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(follow_symlinks=False))

    def iterdir(self) -> List["Path"]:
        return [self / name for name in os.listdir(self)]

    def entries(self) -> List["Path"]:
        """As glob("*"): a folder that is gone, or cannot be read, has none."""
        try:
            return self.iterdir()
        except OSError:
            return []

    def open(self, mode: str, buffering: int = -1) -> IO[Any]:
        return open(self, mode, buffering)

    def read_bytes(self) -> bytes:
        with open(self, "rb") as file:
            return file.read()

    def write_bytes(self, content: bytes) -> None:
        with open(self, "wb") as file:
            file.write(content)

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        if parents:
            os.makedirs(self, exist_ok=exist_ok)
            return
        try:
            os.mkdir(self)
        except OSError:
            if not (exist_ok and self.is_dir()):
                raise

    def rename(self, target: str) -> None:
        os.rename(self, target)

    def symlink_to(self, target: str) -> None:
        os.symlink(target, self)

    def unlink(self) -> None:
        os.unlink(self)
