"""What the wrapper does without the standard library's large modules gives the same as they do."""

import gzip
import io
import json
import os
import pathlib
import shlex
import signal
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actions.runtime.job import archives
from actions.runtime.job.failure import STOP_SIGNALS
from actions.runtime.job.light import contextlib, threading
from actions.runtime.job.log import from_json, shell_word, to_json
from actions.runtime.job.paths import Path
from actions.runtime.job.sandbox import unpack
from tests.support.wrapper import tar_of
from worker.store.sandbox import add_files

PATHS = st.lists(st.sampled_from(["", ".", "..", "a", "b.root", ".c"]), max_size=4).map("/".join)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@pytest.mark.parametrize(
    ("raised", "seen"), [(None, None), (KeyError, None), (OSError, ValueError), (TypeError, TypeError)]
)
def test_a_context_manager_may_swallow_replace_or_pass_on_an_exception(raised, seen):
    steps = []

    @contextlib.contextmanager
    def guarded(value):
        try:
            with contextlib.suppress(LookupError):
                yield value
        except OSError:
            raise ValueError from None
        finally:
            steps.append("left")

    try:
        with guarded("entered") as value:
            steps.append(value)
            if raised:
                raise raised
    except Exception as error:
        steps.append(type(error))
    assert steps == ["entered", "left", *filter(None, [seen])]


def test_a_thread_is_awaited_for_a_while_or_until_it_ends():
    go, done = threading.Event(), []
    thread = threading.Thread(target=lambda word: go.wait() and done.append(word), args=("x",), daemon=True)
    thread.start()
    thread.join(0.01)
    assert not done and not go.wait(0)
    go.set()
    thread.join()
    assert done == ["x"] and go.wait(0)


def test_only_the_main_thread_takes_a_signal_to_stop():
    def blocked():
        return signal.pthread_sigmask(signal.SIG_BLOCK, ())

    before, masks = blocked(), []
    thread = threading.Thread(target=lambda: masks.append(blocked()), daemon=True)
    thread.start()
    thread.join()
    assert masks[0] >= {*STOP_SIGNALS} and blocked() == before


@given(PATHS, PATHS)
def test_paths_are_those_of_pathlib(first, second):
    if "//" in (first[:2], second[:2]):  # POSIX lets exactly two slashes mean something else
        return
    ours, theirs = Path(first) / second, pathlib.Path(first) / second
    assert (ours, ours.parts, ours.name, ours.suffix) == (
        str(theirs),
        theirs.parts,
        theirs.name,
        theirs.suffix,
    )
    assert (ours.parent, ours.parents) == (str(theirs.parent), list(map(str, theirs.parents)))
    for top in theirs.parents:
        assert ours.relative_to(Path(str(top))) == str(theirs.relative_to(top))


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8))
def test_json_is_that_of_the_json_module(value):
    assert to_json(value) == json.dumps(value).encode()
    assert from_json(json.dumps(value, ensure_ascii=False).encode()) == value


@pytest.mark.parametrize("content", [b"", b'{"a": ', b'{"a" 1}'])
def test_json_that_is_cut_short_is_an_error(content):
    with pytest.raises(ValueError):
        from_json(content)


@given(st.text() | st.text("a'\" $\n=é"))
def test_words_are_quoted_as_by_shlex(word):
    assert shell_word(word) == shlex.quote(word)


@given(st.dictionaries(st.text("aé/.", min_size=1), st.lists(st.binary(), max_size=3), max_size=3))
def test_zipfile_reads_our_zip(members):
    archives.write_zip(packed := io.BytesIO(), members.items())
    with zipfile.ZipFile(packed) as archive:
        found = {name: archive.read(name) for name in archive.namelist()}
    assert found == {name: b"".join(blocks) for name, blocks in members.items()}


@pytest.mark.parametrize("size", [0, 1, 512, 513])
def test_tarfile_reads_our_tar(size):
    with tarfile.open(fileobj=io.BytesIO(archives.tar_of("list.txt", b"x" * size))) as tar:
        assert [(m.name, m.mode, tar.extractfile(m).read()) for m in tar] == [
            ("list.txt", 0o644, b"x" * size)
        ]


def test_a_small_sandbox_of_the_client_is_unpacked_without_tarfile_and_as_by_it(tmp_path, monkeypatch):
    files = {"run.sh": 0o755, "données": 0o444, "empty": 0o644}
    for number, (name, mode) in enumerate(files.items()):
        (tmp_path / name).write_bytes(b"x" * (1024 - 512 * number))
        (tmp_path / name).chmod(mode)
    archive = Path(str(tmp_path / "sandbox.tar.gz"))

    def unpacked(folder):
        names = unpack(archive, Path(str(folder)), lambda name: True)
        return [
            (name, (p := folder / name).read_bytes(), p.stat().st_mode, p.stat().st_mtime) for name in names
        ]

    for names, is_flat in ((files, False), (["run.sh", "empty"], True)):
        with tarfile.open(archive, "w:gz") as tar:
            add_files(tar, {name: tmp_path / name for name in names}, ())
        assert bool(archives.flat_files(archive)) == is_flat
    ours = unpacked(tmp_path / "ours")
    monkeypatch.setattr(archives, "SMALL_TAR_BYTES", 0)
    assert ours == unpacked(tmp_path / "theirs") and len(ours) == 2


def test_any_other_archive_is_left_to_tarfile(tmp_path):
    whole = tar_of({"a": os.urandom(600), "b": "two"})
    tar = gzip.decompress(whole)
    others = [tar_of({name: "x"}) for name in ("d/a", "/a", "..", "a" * 101)]
    others += [tar, whole + whole, tar_of({"a": bytes(archives.SMALL_TAR_BYTES)})]
    others += [whole[:size] for size in range(0, len(whole), 7)] + [whole[:-1], whole[:-8] + bytes(8)]
    others += [gzip.compress(cut) for cut in (tar[:900], tar[:1536], tar[:2048], b"c" + tar[1:])]
    for content in [whole, *others]:
        (tmp_path / "archive").write_bytes(content)
        names = [file.name for file in archives.flat_files(Path(str(tmp_path / "archive")))]
        assert names == ([b"a", b"b"] if content is whole else [])
