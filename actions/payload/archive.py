"""Packs the job wrapper."""

import zipfile
from functools import cache
from importlib.resources import files
from io import BytesIO

_ENTRY = b"import sys\n\nfrom job.start import start\n\nsys.exit(start())\n"


@cache
def wrapper_archive() -> bytes:
    """Return the wrapper as a zipapp behind its launcher. The same sources always give the same bytes."""
    modules = {
        f"job/{source.name}": source.read_bytes()
        for source in files("actions.runtime.job").iterdir()
        if source.name.endswith(".py")
    }
    packed = BytesIO()
    packed.write(files("actions.runtime").joinpath("launcher.sh").read_bytes())
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted({**modules, "__main__.py": _ENTRY}.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
