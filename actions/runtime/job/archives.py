"""Reads and writes the archives that every job has. tarfile and zipfile take long to import."""

import struct
import time
import zlib

from .light import IO, Iterable, List, NamedTuple, Tuple
from .paths import Path

SMALL_TAR_BYTES = 1 << 20
_GZIP, _DEFLATE = 16 + zlib.MAX_WBITS, -zlib.MAX_WBITS
_BLOCK = 512
_TAR_HEADER = struct.Struct("100s8s8s8s12s12s8sc100x8s80x155s12x")
"""Name, mode, user, group, size, mtime, checksum, type, magic, and the name's prefix."""
_REGULAR, _USTAR = b"0", b"ustar\x0000"


class TarFile(NamedTuple):
    name: bytes
    mode: int
    mtime: int
    content: bytes


def _checksum(header: bytes) -> bytes:
    return b"%06o\0 " % sum(header[:148] + b" " * 8 + header[156:])


def flat_files(archive: Path) -> List[TarFile]:
    """Return the files of a small, undamaged .tar.gz without folders or links. For any other, return none."""
    if archive.stat().st_size > SMALL_TAR_BYTES:
        return []
    files, at, gzip = [], 0, zlib.decompressobj(_GZIP)
    try:
        tar = gzip.decompress(archive.read_bytes(), SMALL_TAR_BYTES)
        while tar[at : at + _BLOCK] != bytes(_BLOCK):
            header = tar[at : at + _BLOCK]
            name, mode, _, _, size, mtime, checksum, kind, magic, prefix = _TAR_HEADER.unpack(header)
            name = name.partition(b"\0")[0]
            if (checksum, kind, magic, prefix[0]) != (_checksum(header), _REGULAR, _USTAR, 0):
                return []
            mode, size, mtime = (int(number.rstrip(b"\0"), 8) for number in (mode, size, mtime))
            if b"/" in name or not name.strip(b".") or size < 0:
                return []
            at += _BLOCK
            files.append(TarFile(name, mode, mtime, tar[at : at + size]))
            at += size + -size % _BLOCK
    except (zlib.error, struct.error, ValueError):
        return []
    return files if gzip.eof and not gzip.unused_data else []


def tar_of(name: str, content: bytes) -> bytes:
    """Return a .tar.gz of one file, whose name is short."""
    numbers = (b"%07o" % 0o644, b"0", b"0", b"%011o" % len(content), b"%011o" % int(time.time()))
    fields = [name.encode(), *numbers, b"", _REGULAR, _USTAR, b""]
    fields[6] = _checksum(_TAR_HEADER.pack(*fields))
    tar = _TAR_HEADER.pack(*fields) + content + bytes(-len(content) % _BLOCK + 2 * _BLOCK)
    gzip = zlib.compressobj(1, wbits=_GZIP)
    return gzip.compress(tar) + gzip.flush()


_ZIP64, _MADE_ON_UNIX, _UTF8_NAMES, _IN_ZIP64_FIELD = 45, 3 << 8, 1 << 11, 0xFFFFFFFF
_FIRST_OF_1980 = 1 << 5 | 1


def write_zip(file: IO[bytes], members: Iterable[Tuple[str, Iterable[bytes]]]) -> None:
    """Write each name with its content. The form is always ZIP64, which has no limit on sizes."""
    index = []
    for text, blocks in members:
        name, start = text.encode(), file.tell()
        file.write(bytes(len(_zip_header(name, 0, 0, 0))))
        data_start, crc, size, deflate = file.tell(), 0, 0, zlib.compressobj(1, wbits=_DEFLATE)
        for block in blocks:
            crc, size = zlib.crc32(block, crc), size + len(block)
            file.write(deflate.compress(block))
        file.write(deflate.flush())
        end = file.tell()
        file.seek(start)
        file.write(_zip_header(name, crc, size, end - data_start))
        file.seek(end)
        index.append(_zip_index_entry(name, crc, size, end - data_start, start))
    start, count = file.tell(), len(index)
    size = file.write(b"".join(index))
    file.write(struct.pack("<4sQ2H8x4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, count, count, size, start))
    file.write(struct.pack("<4s4xQI", b"PK\6\7", start + size, 1))
    file.write(struct.pack("<4s4x2H2I2x", b"PK\5\6", 0xFFFF, 0xFFFF, _IN_ZIP64_FIELD, _IN_ZIP64_FIELD))


def _zip_fields(name: bytes, crc: int, numbers: Tuple[int, ...]) -> Tuple[bytes, bytes]:
    """Return what a file's header and its entry in the index have in common: before its name, and after."""
    extra = struct.pack(f"<2H{len(numbers)}Q", 1, 8 * len(numbers), *numbers)
    form = struct.pack("<3H2xH", _ZIP64, _UTF8_NAMES, zlib.DEFLATED, _FIRST_OF_1980)
    return form + struct.pack("<3I2H", crc, _IN_ZIP64_FIELD, _IN_ZIP64_FIELD, len(name), len(extra)), extra


def _zip_header(name: bytes, crc: int, size: int, packed_size: int) -> bytes:
    fields, extra = _zip_fields(name, crc, (size, packed_size))
    return b"PK\3\4" + fields + name + extra


def _zip_index_entry(name: bytes, crc: int, size: int, packed_size: int, start: int) -> bytes:
    fields, extra = _zip_fields(name, crc, (size, packed_size, start))
    mode_and_start = struct.pack("<6x2I", 0o600 << 16, _IN_ZIP64_FIELD)
    return struct.pack("<4sH", b"PK\1\2", _MADE_ON_UNIX | _ZIP64) + fields + mode_and_start + name + extra
