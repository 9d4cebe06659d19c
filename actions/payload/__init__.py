"""The two files that a DAG ships so that its jobs can run: the wrapper, and what it must know of the task."""

from actions.payload.archive import wrapper_archive
from actions.payload.description import task_description, task_file

__all__ = ["task_description", "task_file", "wrapper_archive"]
