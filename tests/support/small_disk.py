"""A real file system that is soon full, with no need for root."""

from contextlib import contextmanager
from pathlib import Path

from worker.stack.children import Child


@contextmanager
def small_disk(folder, size_mb):
    """Yield a path on a tmpfs. It is mounted in a child's namespace, and goes with the child."""
    folder.mkdir(parents=True)
    script = f'mount -t tmpfs -o size={size_mb}m tmpfs "$0" && mkdir "$0/store" && exec sleep infinity'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    holder = Child("The small disk", command, folder.with_suffix(".log"))
    try:
        path = Path(f"/proc/{holder.process.pid}/root{folder}/store")
        holder.wait_until(path.exists)
        yield path
    finally:
        holder.stop()
