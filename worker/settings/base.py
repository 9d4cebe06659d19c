"""The base of all sections of the settings. The string under a field is its documentation."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
"""For settings: a whole number from 0."""
Positive = Annotated[int, msgspec.Meta(gt=0)]
"""For settings: a whole number from 1."""
Seconds = Annotated[float, msgspec.Meta(gt=0)]
"""For settings: a number above 0."""
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
"""For settings: a number from 0."""
HttpsUrl = Annotated[str, msgspec.Meta(pattern=r"^https://[^/\s]")]
"""For settings: a URL that begins with https://."""


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table of settings. Raise ValueError in __post_init__ for values that disagree."""


class PluginSettings(Section, frozen=True):
    """A plugin's own settings. Name the class in an entry point; `settings.of(TheClass)` reads them."""

    table: ClassVar[str]
    """The keys go under `[plugins.<table>]` in the settings. The entry point must have the same name."""
    published: ClassVar[tuple[str, ...]] = ()
    """Only for the plugins that we ship: keys whose values commands take from the workers. List no secret."""

    def private_files(self) -> Iterable[str | None]:
        """Return the files and folders that jobs on the local pool must never be shown."""
        return ()
