"""The job's log, of bounded size, and the encoding of the text that goes into it and into the report.

A node's Python may know only ASCII, as 3.6 does without a locale. So the wrapper keeps all text as
os.fsdecode gives it, and names and arguments keep their UTF-8 bytes.
"""

import os

from .light import Any, Iterable, Set, c_json, contextlib, json, re, threading
from .paths import Path


class _UsualJson:
    """The settings with which json.loads calls its scanner."""

    strict, object_hook, object_pairs_hook = True, None, None
    parse_int, parse_float, parse_constant = int, float, float


def from_json(content: bytes) -> Any:
    """Only for the worker's own files: unlike json.loads, it ignores what follows the value."""
    try:
        return c_json.make_scanner(_UsualJson)(os.fsdecode(content).lstrip(), 0)[0]
    except (StopIteration, SystemError):  # without its module, the scanner cannot say what is wrong
        return json.loads(os.fsdecode(content))


def native(text: str) -> str:
    return os.fsdecode(text.encode(errors="surrogateescape"))


def readable(text: str) -> str:
    """Return valid Unicode. Bytes that are not UTF-8 become backslash escapes."""
    try:
        text = os.fsencode(text).decode(errors="surrogateescape")
    except UnicodeEncodeError:
        text = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return text.encode(errors="backslashreplace").decode()


def in_unicode(value: Any) -> Any:
    """Apply `readable` to all the text in a JSON value."""
    if isinstance(value, dict):
        return {in_unicode(key): in_unicode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [in_unicode(item) for item in value]
    return readable(value) if isinstance(value, str) else value


def to_json(value: Any) -> bytes:
    """Return what json.dumps would."""
    usual = (None, None, c_json.encode_basestring_ascii, None, ": ", ", ", False, False, True)
    encode = c_json.make_encoder(*usual)
    text = "".join(encode(value, 0))
    return ("".join(encode(in_unicode(value), 0)) if "\\u" in text else text).encode()


_PLAIN = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_@%+=:,./-")


def shell_word(text: str) -> str:
    """Return what shlex.quote would."""
    return text if text and _PLAIN.issuperset(text) else "'" + text.replace("'", "'\"'\"'") + "'"


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(shell_word, words))


QUOTE_HEADING = "Its last lines:"
QUOTED_LINES = 10
QUOTED_BYTES = 1500
_SWITCH = b"Fill: Switching to new file: "
_FILE_NAME = rb"(?:[^\n]*/)?([^/\r\n]{1,255})\r?\n"


class Log:
    """Keeps the start and the end of what is written. The start is on disk too, for condor_ssh_to_job."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self.written = 0
        self.further_files: Set[str] = set()
        """The files that a TTree has switched to at its maximum size, according to ROOT's messages."""
        self._file = path.open("wb", buffering=0)
        self._head_limit = limit_bytes // 4
        self._tail_limit = limit_bytes - self._head_limit
        self._head = bytearray()
        self._tail = bytearray()
        self._recent = b""
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        with self._lock:
            self.written += len(data)
            if _SWITCH in self._recent + data:
                self.further_files.update(
                    map(os.fsdecode, re.findall(_SWITCH + _FILE_NAME, self._recent + data))
                )
            self._recent = (self._recent + data[-QUOTED_BYTES:])[-QUOTED_BYTES:]
            head = data[: self._head_limit - len(self._head)]
            self._head += head
            self._tail += data[len(head) :]
            del self._tail[: -self._tail_limit]
            if head:
                with contextlib.suppress(OSError):  # on a full disk, the log goes on in memory
                    self._file.write(head)

    def note(self, text: str) -> None:
        """Add a line of the wrapper's own. `quote` shows only what comes after it."""
        start = "\n" if self._recent and not self._recent.endswith(b"\n") else ""
        self.write(f"{start}== {readable(text)}\n".encode())
        self._recent = b""

    def quote(self) -> str:
        """Return the program's last lines, to append to a message.

        They start on a new line, because summaries show only the first line of a message.
        """
        lines = [line for line in self._recent.decode(errors="replace").splitlines() if line.strip()]
        return "\n".join(["", QUOTE_HEADING, *lines[-QUOTED_LINES:]]) if lines else ""

    def so_far(self) -> bytes:
        with self._lock:
            left_out = self.written - len(self._head) - len(self._tail)
            gap = f"\n== {left_out} bytes of output are left out here\n" if left_out else ""
            return b"".join((self._head, gap.encode(), self._tail))
