"""The two files that a DAG ships so that its jobs can run: the wrapper, and what it must know of the task."""
