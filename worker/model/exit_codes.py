"""CRAB's exit codes for jobs that were removed."""

MEMORY = 50660
DISK = 50662
WALL_TIME = 50664
IDLE = 50665
OTHER_REMOVAL = 50669
