"""A long list, a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

PAGE_SIZE = 50


@dataclass(frozen=True)
class Paged(Generic[T]):
    items: Sequence[T]
    number: int
    pages: int
    total: int

    @property
    def span(self) -> str:
        first = (self.number - 1) * PAGE_SIZE
        return f"{first + 1:,} to {first + len(self.items):,} of {self.total:,}"


def paged(items: Sequence[T], number: int) -> Paged[T]:
    """A number past the end gives the last page, since lists shrink while they are read."""
    pages = max(1, -(-len(items) // PAGE_SIZE))
    number = min(number, pages)
    return Paged(items[(number - 1) * PAGE_SIZE : number * PAGE_SIZE], number, pages, len(items))
