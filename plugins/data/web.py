"""Streamed requests to a CMS web service, with a deadline, and errors that say who is at fault."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TypeVar

import httpx
import ijson
import msgspec

from plugins.data.web_errors import RequestDropped, Throttled, error_for
from worker.api import Retry, connection_fault

T = TypeVar("T")
R = TypeVar("R")
Chunks = Iterator[bytes]
Reader = Callable[[httpx.Headers, Chunks], T]

_THROTTLED_PAUSES_S = (0.1, 0.4, 1, 2, 4, 8)
_LONGEST_PAUSE_S = 30
"""The most that one call sleeps in all. After that it raises, so that the step frees its process."""
_ERROR_BYTES = 1 << 16


@dataclass(frozen=True)
class WebService:
    name: str
    url: str
    client: httpx.Client
    deadline_s: float
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def get(self, path: str, query: Mapping[str, str], read: Callable[[Chunks], T]) -> T:
        """GET `path`, and pass the body to `read` as it arrives."""
        return self.exchange(path, query, lambda _, chunks: read(chunks))

    def exchange(
        self, path: str, query: Mapping[str, str], read: Reader[T], method: str = "GET", body: object = None
    ) -> T:
        """Send a request, with `body` as JSON, and return what `read` makes of the reply.

        The request is repeated after a dropped connection or a rate limit, so the server may get it twice.
        A lookup makes thousands of requests, and should not start again because one of them failed.
        """
        pauses, drops = iter(_THROTTLED_PAUSES_S), 0
        patience_s = min(self.deadline_s, _LONGEST_PAUSE_S)
        while True:
            try:
                return self._once(path, query, read, method, body)
            except RequestDropped:
                drops += 1
                if drops > 1:
                    raise
            except Throttled as error:
                # The pause is random, so that threads which were throttled together do not retry together.
                pause_s = error.pause_s + next(pauses, math.inf) * random.uniform(1, 1.5)
                patience_s -= pause_s
                if patience_s < 0:
                    raise
                time.sleep(pause_s)

    def _once(self, path: str, query: Mapping[str, str], read: Reader[T], method: str, body: object) -> T:
        url = httpx.URL(f"{self.url.rstrip('/')}/{path}" if path else self.url)
        url = url.copy_merge_params(query) if query else url
        who = f"{self.name} ({url.host}{url.path[:200]})"
        deadline = time.monotonic() + self.deadline_s
        try:
            with self.client.stream(
                method, url, json=body, headers=self.headers, timeout=self.deadline_s
            ) as reply:
                if reply.status_code not in (200, 201):
                    raise error_for(who, reply, _error_body(_until(deadline, reply)))
                return read(reply.headers, _until(deadline, reply))
        except httpx.TimeoutException:
            raise Retry(f"{who} did not answer within {self.deadline_s:g} s.") from None
        except httpx.RequestError as error:
            raise RequestDropped(f"The connection to {who} failed: {connection_fault(error)}") from None
        except (ValueError, ijson.JSONError) as error:
            problem = str(error).partition("\n")[0][:200]
            raise Retry(f"{who} gave a reply that cannot be used: {problem}") from None


def _error_body(chunks: Chunks) -> bytes:
    body = b""
    for chunk in chunks:
        body += chunk
        if len(body) >= _ERROR_BYTES:
            break
    return body[:_ERROR_BYTES]


def _until(deadline: float, reply: httpx.Response) -> Chunks:
    """Yield the body until the deadline. httpx's timeout covers each read, but not the whole reply."""
    for chunk in reply.iter_bytes():
        if time.monotonic() > deadline:
            raise httpx.ReadTimeout("past the deadline")
        yield chunk


def list_items(chunks: Chunks, kind: type[T]) -> Iterator[T]:
    """Yield the items of a JSON list. A list that is cut short, or followed by anything, is an error."""
    parsed = ijson.sendable_list()
    parser = ijson.items_coro(parsed, "item", use_float=True)
    start = b""
    for chunk in chunks:
        start = start or chunk.lstrip()[:1]
        if start not in b"[":
            break
        parser.send(chunk)
        yield from msgspec.convert(list(parsed), list[kind])  # type: ignore[valid-type]
        parsed.clear()
    if start != b"[":
        raise ValueError("it is not a JSON list" if start else "it is empty")
    parser.close()


def line_items(chunks: Chunks, kind: type[T]) -> list[T]:
    """Return the items of a reply that has one JSON value on each line."""
    decoder = msgspec.json.Decoder(kind)
    items, rest = [], b""
    for chunk in chunks:
        lines, _, rest = (rest + chunk).rpartition(b"\n")
        items += decoder.decode_lines(lines)
    return items + decoder.decode_lines(rest)


def for_each(work: Callable[[T], R], subjects: Sequence[T], at_once: int) -> dict[T, R]:
    """Call `work` for each subject, `at_once` at a time. The first error cancels the calls not yet begun."""
    with ThreadPoolExecutor(at_once) as pool:
        futures = [pool.submit(work, subject) for subject in subjects]
        wait(futures, return_when=FIRST_EXCEPTION)
        pool.shutdown(cancel_futures=True)
    # Calls start in order, so the loop meets the failed one before any that was cancelled.
    return {subject: future.result() for subject, future in zip(subjects, futures, strict=True)}
