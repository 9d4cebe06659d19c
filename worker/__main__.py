"""`python -m worker` is the taskworker command."""

from worker.cli.main import main

main()
