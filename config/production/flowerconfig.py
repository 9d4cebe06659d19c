"""/etc/taskworker/flowerconfig.py: Flower with a login. Whoever logs in can send the workers any message."""

import os
import sys
from pathlib import Path

# systemd passes /etc/taskworker/flower-logins, which has one user:password a line.
try:
    _logins = Path(os.environ["CREDENTIALS_DIRECTORY"], "logins").read_text(encoding="utf-8-sig")
except UnicodeDecodeError:
    sys.exit("flower-logins must be saved as UTF-8.")
basic_auth = [line.strip() for line in _logins.splitlines() if line.strip()]
if not basic_auth or not all(login.partition(":")[2] for login in basic_auth):
    sys.exit("flower-logins must have at least one line, and each must read user:password.")

# Reach it through SSH or an HTTPS proxy. On any other address, also set certfile and keyfile.
address = "127.0.0.1"

# True removes Kill, Resubmit, Drain, Revoke and every other control that changes something.
read_only = False

# Rows are kept in memory, and saved every five minutes and at a stop.
max_tasks = 50_000
persistent = True
db = os.path.join(os.environ["STATE_DIRECTORY"], "rows")
state_save_interval = 300_000
