"""Gathers what is wrong with a request, so that its author hears all of it at once."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from worker.errors import Refuse

MAX_REPORTED = 40


class _Several(Refuse):
    def __init__(self, each: Sequence[Refuse]) -> None:
        count = f"At least {len(each)}" if len(each) >= MAX_REPORTED else len(each)
        super().__init__(f"{count} things are wrong:" + "".join(f"\n  - {one}" for one in each), each[0].code)
        self.each = each


class Mistakes:
    """Gathers refusals, to raise them as one."""

    def __init__(self) -> None:
        self._found: dict[str, Refuse] = {}
        self._faulty_keys: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, message: str, about: str | None = None) -> None:
        with self.noted(about):
            raise Refuse(message)

    @contextmanager
    def noted(self, about: str | None = None) -> Iterator[None]:
        """Note a Refuse in the block, and go on after it.

        `about` names the key at fault. Later refusals that mention this key are dropped, as they would only
        follow from this one.
        """
        try:
            yield
        except Refuse as refusal:
            for one in refusal.each if isinstance(refusal, _Several) else [refusal]:
                if about or self._faulty_keys.isdisjoint(re.findall(r"\w+", str(one))):
                    self._found.setdefault(str(one), one)
            self._faulty_keys.update(filter(None, [about]))
        if len(self._found) >= MAX_REPORTED:
            self.refuse()

    def refuse(self) -> None:
        """Raise Refuse, if anything was noted."""
        if found := list(self._found.values()):
            raise found[0] if len(found) == 1 else _Several(found)
