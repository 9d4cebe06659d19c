"""Flower never runs without a login: every user and job of this machine can reach loopback."""

import html
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from worker.settings import Settings

USER = "taskworker"


def password_file(settings: Settings) -> Path:
    """The file is in the home folder, which no job can see."""
    return settings.home_path / "flower" / "password"


def own_password(settings: Settings) -> str:
    """Return the password in its file, which is made if there is none."""
    file, password = password_file(settings), ""
    for folder in (settings.home_path, file.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch(0o600)
    file.chmod(0o600)
    with suppress(UnicodeDecodeError):
        password = file.read_text(encoding="utf-8-sig").strip()
    if not password:
        password = secrets.token_urlsafe(18)
        file.write_text(f"{password}\n", encoding="utf-8")
    return password


def login_page(settings: Settings, address: str) -> str:
    """Return a page, for a private file, that logs its reader in to the Flower at `address`.

    A click on an address starts the browser with it, and every user can see that in `ps`. So no address
    may hold the password.
    """
    return (
        '<!doctype html><meta charset="utf-8"><title>Flower</title>\n'
        f'<form method="post" action="{html.escape(address.rstrip("/"))}/crab/login">\n'
        f'<input type="hidden" name="password" value="{html.escape(own_password(settings))}">\n'
        "<button>Open Flower</button></form><script>document.forms[0].submit()</script>\n"
    )


def where_to_find(settings: Settings) -> str:
    return f"Log in to Flower as {USER}, with the password in {password_file(settings)}."


def require_login(options: Any, settings: Settings) -> None:
    """Call this once Flower has read its flags, variables and file."""
    options.basic_auth = [login for login in options.basic_auth or () if login]
    if not all(login.partition(":")[2] for login in options.basic_auth):
        sys.exit("taskworker: each of Flower's basic_auth logins must read user:password.")
    if not (options.basic_auth or options.auth):
        options.basic_auth = [f"{USER}:{own_password(settings)}"]
        print(where_to_find(settings), file=sys.stderr, flush=True)
