"""Packs the job wrapper."""

import marshal
import zipfile
from functools import cache
from importlib.resources import files
from importlib.util import MAGIC_NUMBER
from io import BytesIO

# os._exit skips Python's shutdown, which takes as long as a short job. The wrapper has closed its files.
_WRAPPER_MAIN = b"import os\n\nfrom job.start import start\n\nos._exit(start())\n"
_UNCHECKED_PYC = (1).to_bytes(4, "little") + bytes(8)
"""The rest of a .pyc file's header. It tells Python not to compare the bytecode with its source."""


@cache
def wrapper_archive(*, with_bytecode: bool = False) -> bytes:
    """Return the wrapper: launcher.sh followed by a zipapp. The same sources always give the same bytes.

    A node with the worker's version of Python uses the bytecode. Any other version ignores it.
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
        for name, content in sorted({**modules, "__main__.py": _WRAPPER_MAIN}.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _compiled(name: str, source: bytes) -> bytes:
    return MAGIC_NUMBER + _UNCHECKED_PYC + marshal.dumps(compile(source, name, "exec", dont_inherit=True))
