"""Flower as `celery -A worker flower` starts it, with no login of the operator's."""

import re
import stat

import httpx
import pytest

from tests.support.flower import COMMAND, start_flower
from tests.support.service import clean_environment
from worker.monitoring.flower_login import USER, own_password, password_file
from worker.settings import Settings
from worker.stack.children import Child, free_port

pytestmark = pytest.mark.slow

WITHOUT_DATA = ("/", "/healthcheck", "/static/x", "/login", "/logout", "x")
OURS = ("", "/tasks", "/task/x", "/task/x/log", "/task/x/log/1/0")


def test_every_route_with_data_needs_the_password_that_flower_has_made(tmp_path, redis_url):
    from flower.urls import handlers

    port, log = free_port(), tmp_path / "log"
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", TASKWORKER_REDIS_URL=redis_url)
    env |= {"FLOWER_UNAUTHENTICATED_API": "true", "FLOWER_BASIC_AUTH": ""}
    patterns = (route[0] if isinstance(route, tuple) else route.regex.pattern for route in handlers)
    paths = {
        re.sub(r"\(?\.[*+]\)?", "x", pattern).removesuffix("$").removesuffix("/?") for pattern in patterns
    }
    paths = {*paths, "/?json=1", *(f"/crab{path}" for path in OURS)} - {*WITHOUT_DATA}
    flower = start_flower(log, env, f"http://127.0.0.1:{port}", [*COMMAND, f"--port={port}"])
    try:
        file = tmp_path / "home/flower/password"
        password = file.read_text().strip()
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        for path in paths:
            for login in (None, (USER, "wrong")):
                codes = {http.request(verb, path, auth=login).status_code for verb in ("GET", "POST")}
                assert 401 in codes and codes <= {401, 405}, path
        for path in ("/crab", "/metrics", "/api/tasks"):
            assert http.get(path, auth=(USER, password)).status_code == 200
    finally:
        flower.stop()
    assert len(paths) > 30 and len(password) >= 20 and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert str(file) in log.read_text() and password not in log.read_text()


def test_a_login_without_a_password_stops_flower(tmp_path, redis_url):
    env = clean_environment(TASKWORKER_HOME=tmp_path, TASKWORKER_REDIS_URL=redis_url, FLOWER_BASIC_AUTH="op:")
    flower = Child("Flower", [*COMMAND, f"--port={free_port()}"], tmp_path / "log", env)
    try:
        assert flower.process.wait(120) == 1 and "user:password" in flower.log.read_text()
    finally:
        flower.stop()


@pytest.mark.parametrize(("saved", "kept"), [(b"\xef\xbb\xbfmine\r\n\r\n", True), (b" \n", False)])
def test_a_password_that_its_user_has_saved_is_kept_and_made_private(tmp_path, saved, kept):
    settings = Settings(home=str(tmp_path))
    first = own_password(settings)
    assert own_password(settings) == first
    password_file(settings).write_bytes(saved)
    password_file(settings).chmod(0o644)
    password = own_password(settings)
    assert password == "mine" if kept else len(password) == len(first) and password != first
    assert stat.S_IMODE(password_file(settings).stat().st_mode) == 0o600
