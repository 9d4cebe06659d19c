"""A round's bundle: the archive that its DAG unpacks, and the names of the files in it."""

import gzip
import tarfile
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import IO

BUNDLE = "bundle.tar.gz"
DESCRIPTION = "DAGJob.jdl"
"""The file names of `Round.bundle` and `Round.description`."""

WRAPPER = "wrapper.pyz"
TASK = "task.json"
ROUND = "round.json"
TO_RUN_A_JOB = (WRAPPER, TASK)
"""With a job's data and the sandbox, these run a job anywhere. Stored bundles have them under these names."""

Member = tuple[str, bytes]


def pack_into(archive: IO[bytes], members: Iterable[Member], *, executable_scripts: bool = False) -> None:
    """Write (name, content) pairs as a compressed tar file. The same members always give the same bytes."""
    with (
        gzip.GzipFile("", "wb", 1, archive, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.USTAR_FORMAT) as tar,
    ):
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.mode = 0o755 if executable_scripts and content.startswith(b"#!") else 0o644
            tar.addfile(member, BytesIO(content))


def pack(members: Iterable[Member], *, executable_scripts: bool = False) -> bytes:
    archive = BytesIO()
    pack_into(archive, members, executable_scripts=executable_scripts)
    return archive.getvalue()


def fragment(members: Iterable[Member]) -> bytes:
    """Return the start of a bundle, to which what `pack` returns can be added."""
    whole = gzip.decompress(pack(members, executable_scripts=True))
    with tarfile.open(fileobj=BytesIO(whole)) as tar:
        tar.getmembers()
        return gzip.compress(whole[: tar.offset], mtime=0)


def member_of(bundle: IO[bytes], name: str) -> bytes:
    with tarfile.open(fileobj=bundle) as tar:
        content = tar.extractfile(name)
        return content.read() if content else b""


def files_to_run_a_job(bundle: bytes) -> Iterator[Member]:
    """Yield the name and content of the files in a `Round.bundle` that can run a job outside HTCondor."""
    with tarfile.open(fileobj=BytesIO(bundle)) as tar:
        for member in tar:
            if member.name in TO_RUN_A_JOB and (content := tar.extractfile(member)):
                yield member.name, content.read()
