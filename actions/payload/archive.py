"""Packs the job wrapper."""

import marshal
import zipfile
from functools import cache
from importlib.resources import files
from importlib.util import MAGIC_NUMBER
from io import BytesIO

# The wrapper has closed its files by then, and Python's tidying up takes as long as a short job.
_ENTRY = b"import os\n\nfrom job.start import start\n\nos._exit(start())\n"
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)
"""After the magic number of a .pyc file: it is not compared with its source."""


@cache
def wrapper_archive(*, with_bytecode: bool = False) -> bytes:
    """Return the wrapper as a zipapp behind its launcher. The same sources always give the same bytes.

    Bytecode serves a node that has this very version of Python, and any other passes over it.
    """
    modules = {
        f"job/{source.name}": source.read_bytes()
        for source in files("actions.runtime.job").iterdir()
        if source.name.endswith(".py")
    }
    if with_bytecode:
        modules |= {f"{name}c": _compiled(name, source) for name, source in modules.items()}
    packed = BytesIO()
    packed.write(files("actions.runtime").joinpath("launcher.sh").read_bytes())
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted({**modules, "__main__.py": _ENTRY}.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _compiled(name: str, source: bytes) -> bytes:
    return MAGIC_NUMBER + _UNCHECKED + marshal.dumps(compile(source, name, "exec", dont_inherit=True))
