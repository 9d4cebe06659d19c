"""A strict stand-in for crabserver and its S3 cache, over HTTPS on loopback."""

import json
from pathlib import Path

RECORDS = Path(__file__).parents[2] / "data" / "records"


def sample(name: str, **changes) -> dict:
    """Return one of the task records in tests/data/records."""
    return json.loads((RECORDS / f"{name}.json").read_text()) | changes
