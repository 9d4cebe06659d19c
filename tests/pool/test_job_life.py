"""What a job finds on its node, and what it leaves when it is stopped or fails."""

import pytest

from tests.support.pool import RealPool
from tests.support.waiting import eventually

STOPPED = """
echo "job $CRAB_Id, attempt $CRAB_Retry, finds: $(echo *)"
[ "$PWD" = "$_CONDOR_SCRATCH_DIR" ] || exit 9
touch litter
case $1.$CRAB_Retry in
  2.0) grep -qx 'NumShadowStarts = 1' "$_CONDOR_JOB_AD" || { cp task.json out; exit; };;
  3.*) exit;;
  *.1) cp task.json out; exit;;
esac
trap 'echo "asked to leave"; exit' TERM
sleep 600 &
touch waiting
wait
"""


def test_jobs_that_are_removed_evicted_or_held_with_their_dag_leave_logs_and_exit_codes(
    deploy, pool, tmp_path
):
    service = deploy()
    task = service.task(STOPPED, jobs=4, JobType={"outputFiles": ["out"], "inputFiles": ["in/task.json"]})
    (task.parent / "in").mkdir()
    (task.parent / "in/task.json").write_text("the user's")
    name = service.submit(task)
    eventually(lambda: len(list(pool.folder.glob("execute/*/waiting"))) == 3)
    dag = pool.dags(name)[0]
    for job, action in (("1", "Remove"), ("2", "Vacate")):
        assert pool.act(dag["schedd"], action, f'CRAB_ReqName == "{name}" && CRAB_Id == "{job}"') == 1
    eventually(
        lambda: service.job_states(name) == {"1": "failed", "2": "finished", "3": "failed", "4": "running"}
    )
    pool.act(dag["schedd"], "Remove", f"ClusterId == {dag['ClusterId']}")
    service.wait(name)
    for job in "14":
        assert "\nasked to leave\n" in service.cli("getlog", name, "--jobids", job).stdout
    restarted = service.cli("getlog", name, "--jobids", "2").stdout
    assert "Exit code 0" in restarted and "litter" not in restarted and "result." not in restarted

    service.cli("resubmit", name, "--jobids", "4")
    eventually(lambda: service.job_states(name)["4"] == "finished")
    service.cli("getlog", name, "--out", tmp_path / "logs")
    for attempt in (0, 1):
        assert f"job 4, attempt {attempt}" in (tmp_path / f"logs/job_out.4.{attempt}.txt").read_text()
    service.cli("getoutput", name, "--out", tmp_path / "out")
    outputs = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert outputs == {"out_2": "the user's", "out_4": "the user's"}

    assert [len(job["attempts"]) for job in service.status(name)["jobs"]] == [1, 1, 1, 2]
    ours = f'CRAB_ReqName == "{name}" && CRAB_DAGType == "Job"'
    eventually(lambda: len(pool.history(ours, ["ClusterId"])) == 5)
    ads = {(ad["CRAB_Id"], ad["CRAB_Retry"]): ad for ad in pool.history(ours)}
    codes = {key: (ad.get("Chirp_CRAB3_Job_ExitCode"), ad.get("JobExitCode")) for key, ad in ads.items()}
    assert [codes[key] for key in (("2", 0), ("3", 0), ("4", 1))] == [(0, None), (60302, 60302), (0, None)]
    assert ads["2", 0]["NumShadowStarts"] == 2 and ads["2", 0]["CRAB_localOutputFiles"] == "out=out_2"


SECOND_MACHINE_AND_TOKENS = """
DAEMON_LIST = $(DAEMON_LIST) STARTD2 CREDD
DC_DAEMON_LIST = + SCHEDD2 STARTD2
STARTD2 = $(STARTD)
STARTD2_ARGS = -f -local-name STARTD2
STARTD2_ENVIRONMENT = "_CONDOR_NETWORK_HOSTNAME=second.test"
STARTD2.STARTD_LOG = /pool/log/Start2Log
STARTD2.STARTD_ADDRESS_FILE = /pool/log/.startd2_address
STARTD2.EXECUTE = /pool/execute2
CREDD_ARGS = -f
SEC_CREDENTIAL_DIRECTORY_OAUTH = /pool/oauth
"""


@pytest.fixture
def larger_pool(tmp_path):
    for folder in ("execute2", "oauth/pool"):
        (tmp_path / "pool" / folder).mkdir(parents=True)
    pool = RealPool(tmp_path / "pool", SECOND_MACHINE_AND_TOKENS)
    yield pool
    pool.stop()


class TestWithTwoMachinesAndTokens:
    @pytest.fixture
    def pool(self, larger_pool):
        return larger_pool

    def test_retries_pause_and_move_on_and_the_schedds_token_comes_along(self, deploy, pool, tmp_path):
        service = deploy({"jobs": {"retry_delay_s": 4, "token_service": "cms_crab"}})
        script = 'cat "${BEARER_TOKEN_FILE:-/dev/null}" >out; [ $CRAB_Retry = "$2" ]'
        name = service.submit(service.task(script, JobType={"outputFiles": ["out"], "scriptArgs": ["2"]}))
        eventually(lambda: pool.nodes(name), "the DAG to start while the schedd has no token")

        for file, content in (("cms_crab.top", "{}"), ("cms_crab.use", "a token")):
            (pool.folder / "oauth/pool" / file).write_text(content)
            (pool.folder / "oauth/pool" / file).chmod(0o600)
        later = service.submit(service.task(script, JobType={"outputFiles": ["out"], "scriptArgs": ["0"]}))
        for task, token in ((name, ""), (later, "a token")):
            assert service.wait(task)["status"] == "COMPLETED"
            service.cli("getoutput", task, "--out", tmp_path / task)
            assert (tmp_path / task / "out_1").read_text() == token

        first, second, third = pool.nodes(name)
        machines = [node["LastRemoteHost"].rpartition("@")[2] for node in (first, second)]
        assert second["CRAB_FailedMachines"] == machines[0] != machines[1]
        assert third["CRAB_FailedMachines"] == "localhost,second.test"
        for failed, retry in ((first, second), (second, third)):
            assert retry["QDate"] - failed["CompletionDate"] >= 4
