"""Handles text on a node whose Python knows only ASCII, as 3.6 does without a locale.

The wrapper keeps all text as os.fsdecode gives it, so that names and arguments keep their UTF-8 bytes.
"""

import json
import os
import shlex
from typing import Any, Iterable


def from_json(content: bytes) -> Any:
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
    return json.dumps(in_unicode(value)).encode()


def shell_line(words: Iterable[str]) -> str:
    return " ".join(map(shlex.quote, words))
