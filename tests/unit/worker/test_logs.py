"""What a program logs that has not set up logging, as a script with a Client."""

import subprocess
import sys

SCRIPT = """
from worker.api import get_logger

def fail(password):
    raise KeyError("bug")

try:
    fail("sec" + "ret")
except KeyError:
    get_logger().exception("It broke")
"""


def test_a_traceback_goes_to_standard_error_and_shows_no_variables(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert "KeyError" in done.stderr and "secret" not in done.stderr and not done.stdout
