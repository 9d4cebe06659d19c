"""The Redis that commands start in the background for an existing pool, while no task needs a worker."""

import os
import socket
import stat
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from redis import Redis

from tests.support.desk import Desk
from tests.support.waiting import eventually
from worker.errors import Fail
from worker.settings.existing_pool import remember_pool
from worker.settings.loading import load_settings, with_settings
from worker.stack import background
from worker.stack.background import Background, stop
from worker.stack.claim import Home


@pytest.fixture
def settings(tmp_path):
    """The home's path is too long for a Unix socket, and others may read the folder."""
    home = tmp_path / ("long " * 30)
    home.mkdir(0o755)
    settings = load_settings({"TASKWORKER_HOME": str(home), "TASKWORKER_POOL": "existing"})
    yield settings
    stop(settings, force=False)


def started(settings):
    command = Background(settings)
    command.start()
    return command


def processes(settings):
    supervisor = psutil.Process(Home(settings.home_path).claim().pid)
    return [supervisor, *supervisor.children()]


def await_end(ended):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(is_alive, ended)), timeout=60)


def redis_of(command):
    return Redis.from_url(command.settings.redis_url)


def test_the_pool_of_the_latest_task_counts_unless_one_is_named(tmp_path):
    def loaded(**more):
        named = {f"TASKWORKER_{key.upper()}": value for key, value in more.items()}
        return load_settings({"TASKWORKER_HOME": str(tmp_path), **named})

    assert (loaded().pool, loaded().home_path, loaded().engine.processes) == ("private", tmp_path, 4)
    remember_pool(tmp_path, "existing")
    assert (loaded().home_path, loaded().engine.processes) == (tmp_path / "existing-pool", 1)
    assert loaded().runs_in_background and not loaded().uses_local_pool
    assert loaded(pool="private").pool == loaded(redis_url="redis://site.invalid").pool == "private"
    own = loaded(engine__processes="3", name="123", schedds__weights='{"A@b": 2}')
    assert (own.engine.processes, own.engine.reconcile_interval_s) == (3, 5)
    assert load_settings(with_settings({"TASKWORKER_MAX_RETRY": "1"}, own)) == own


def test_redis_is_private_comes_back_after_a_kill_and_stops_when_the_last_command_leaves(settings):
    with closing(started(settings)) as first, closing(started(settings)) as second:
        supervisor, server = processes(settings)
        folder = Path(Home(settings.home_path).claim().folder)
        assert first.settings == second.settings
        assert server.net_connections("inet") == [] and os.getsid(supervisor.pid) != os.getsid(0)
        assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, settings.home_path)} == {0o700}
        redis_of(first).set("kept", 1)
        first.close()

        for killed in (server, supervisor):
            killed.kill()
            await_end([killed])
            second.catch_up()
            assert second.settings == first.settings and redis_of(first).get("kept") == b"1"
        running = processes(settings)
    await_end(running)
    assert Home(settings.home_path).claim() is None and not folder.exists()


def test_a_socket_folder_that_others_can_enter_is_not_used_again(settings):
    with closing(started(settings)) as command:
        folder, running = Path(Home(settings.home_path).claim().folder), processes(settings)
        running[0].kill()
        await_end(running)
        folder.chmod(0o777)
        command.start()
        assert str(folder) not in command.settings.redis_url and redis_of(command).ping()
    (folder / "redis.sock").unlink()
    folder.rmdir()


def test_a_second_login_node_starts_no_redis_until_the_first_has_stopped_or_is_given_up(
    settings, monkeypatch
):
    def on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)

    monkeypatch.setattr(background, "OTHER_HOST_S", 0)
    on("login1")
    with closing(started(settings)) as waiting:
        redis_of(waiting).set("kept", 1)
        running, folder = processes(settings), Home(settings.home_path).claim().folder
        on("login2")
        (settings.home_path / "stack.lock").unlink()  # as if a lock counted only on its own node
        with pytest.raises(Fail, match=r"runs on login1.*`taskworker down --force`"):
            started(settings)
        assert stop(settings, force=False) == "login1"
        await_end(running)
        with pytest.raises(Fail, match="`taskworker down` has stopped"):
            waiting.catch_up()
    for left in Path(folder).glob("*"):
        left.unlink()
    Path(folder).rmdir()

    with closing(started(settings)) as frozen:
        running = processes(settings)
        running[0].suspend()
        on("login1")
        with monkeypatch.context() as impatient:
            impatient.setattr(background, "DOWN_S", 0)
            with pytest.raises(Fail, match=r"Nothing on login2 has answered.*--force"):
                stop(settings, force=False)
            stop(settings, force=True)
        redis_of(frozen).set("kept", 2)
        with closing(started(settings)) as command:
            assert redis_of(command).get("kept") == b"1"
            running[0].resume()
            await_end(running)
            assert Home(settings.home_path).claim().host == "login1" and redis_of(command).ping()


def test_commands_say_what_the_machine_lacks(tmp_path, redis_url, monkeypatch):
    desk = Desk(tmp_path, redis_url, monkeypatch)
    task = desk.file("zmumu")
    monkeypatch.delenv("TASKWORKER_REDIS_URL")
    monkeypatch.setenv("CONDOR_CONFIG", os.devnull)
    assert "where `condor_submit` works" in desk("--pool", "existing", "submit", task, status=1).err
    assert os.environ.get("TASKWORKER_POOL", "") == "" and load_settings().pool == "private"
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert "conda-forge redis-server" in desk("list", "--pool", "existing", status=1).err
    assert desk("down").out == "Nothing runs in the background.\n"
