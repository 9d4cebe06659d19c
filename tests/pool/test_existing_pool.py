"""`--pool existing`, at the tests' own pool. tests/stock has the whole story."""

import json
import re
import subprocess
import sys

import psutil

from tests.support.gate import Gate
from tests.support.pool import ONE, TWO
from tests.support.service import clean_environment, run_cli, write_task
from tests.support.waiting import eventually
from worker.stack.claim import Home

OF_THE_PRIVATE_POOL = re.compile(r"worker\.stack\.(pool|daemons|node|job_view|slots|local)\b")


def test_a_task_is_followed_at_its_schedd_through_a_kill_of_the_background(pool, tmp_path):
    plain = clean_environment(
        TASKWORKER_HOME=tmp_path,
        TASKWORKER_SCHEDDS__LOOK_INTERVAL_S=1,
        TASKWORKER_TASK_DEFAULTS__SHARED_DISK="false",  # this pool's nodes see none of our files
        CONDOR_CONFIG=pool.client_config,
    )
    home, gate = Home(tmp_path / "existing-pool"), Gate(pool)
    try:
        at_one = plain | {"_condor_SCHEDD_HOST": ONE, "PYTHONPROFILEIMPORTTIME": "1"}
        sent = run_cli("submit", write_task(tmp_path / "a", gate.wait), "--pool", "existing", env=at_one)
        first = sent.stdout.strip()
        assert [dag["schedd"] for dag in pool.dags(first)] == [ONE]
        for imports in (sent.stderr, home.log.read_text(), (home.path / "worker.log").read_text()):
            assert "worker.settings.loading" in imports and not OF_THE_PRIVATE_POOL.search(imports)

        at_two = plain | {"_condor_SCHEDD_HOST": TWO}
        second = run_cli("submit", write_task(tmp_path / "b"), env=at_two).stdout.strip()
        assert [dag["schedd"] for dag in pool.dags(second)] == [TWO]

        gate.reached()
        psutil.Process(home.claim().pid).kill()
        gate.open()
        eventually(lambda: not pool.live(first) and not pool.live(second))
        tasks = json.loads(run_cli("status", first, second, "--json", env=plain).stdout)
        assert [task["status"] for task in tasks] == ["COMPLETED"] * 2
        assert [len(pool.nodes(name)) for name in (first, second)] == [1, 1]
        assert not (tmp_path / "pool").exists()
    finally:
        subprocess.run([sys.executable, "-m", "worker", "down"], env=plain, check=True)
        pool.clear()
    assert home.claim() is None
