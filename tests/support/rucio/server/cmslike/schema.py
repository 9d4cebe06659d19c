"""Rucio's own patterns refuse '#' in a name, small letters in a storage node's, and CRAB's activities."""

NAME_LENGTH = 500
NAME = {"type": "string", "pattern": r"^/[\w./#-]{1,499}$"}
RSE = {"type": "string", "pattern": r"^T\d_[A-Z]{2}_\w+$"}
ACTIVITY = {"type": "string"}
SCHEMAS = {"name": NAME, "rse": RSE, "activity": ACTIVITY}
