"""CRAB's exit codes for removals and for stage-out, and ours for jobs whose success cannot be accepted."""

MEMORY = 50660
DISK = 50662
WALL_TIME = 50664
IDLE = 50665
OTHER_REMOVAL = 50669
TOO_MUCH_OUTPUT = 60323
STAGE_OUT = (60307, 60322, TOO_MUCH_OUTPUT, 60403)
"""The job's outputs could not be stored: an error, no permission, no room, a timeout."""

RESULT_LOST = 50117
"""The job exited with 0, but its report or one of its outputs is lost or damaged."""
