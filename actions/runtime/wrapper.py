"""The top of wrapper.pyz. Importing it runs the job."""

import os
import sys
import zipimport

import job  # type: ignore[import-not-found]


class _Importer(zipimport.zipimporter):
    def get_filename(self, fullname: str) -> str:
        """zipimport's own method loads the whole module, so that each would be loaded twice."""
        return f"{self.archive}/{fullname.replace('.', '/')}.py"


sys.path_importer_cache[job.__path__[0]] = _Importer(job.__path__[0])

from job.start import start  # type: ignore[import-not-found]  # noqa: E402

# _exit skips Python's shutdown, which takes as long as a short job. The wrapper has closed its files.
os._exit(start())
