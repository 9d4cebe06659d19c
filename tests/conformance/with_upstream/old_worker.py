"""Runs upstream's TaskWorker. This file is also its configuration, which it imports.

All of it is upstream's but the steps from the input to the DAG's files, for which `Creator` stands in.
"""

import logging
import os
import shutil
import sys
import tarfile
from pathlib import Path
from urllib.parse import urlencode

import htcondor2
from classad2 import quote
from RESTInteractions import CRABRest
from TaskWorker import Main, MasterWorker
from TaskWorker.Actions import Handler
from TaskWorker.Actions.TaskAction import TaskAction
from TaskWorker.DataObjects.Result import Result
from WMCore.Configuration import ConfigurationEx

certificate, key = os.environ["X509_USER_CERT"], os.environ["X509_USER_KEY"]
home = Path("old-worker").absolute()
config = ConfigurationEx()
sections = {
    "TaskWorker": {
        "name": os.environ["OLD_NAME"],
        "is_canary": os.environ["OLD_IS_CANARY"] == "True",
        "canary_name": "none",
        "recurringActions": ["RenewRemoteProxies"],
        "instance": "prod",
        "cmscert": certificate,
        "cmskey": key,
        "polling": 2,
        "nslaves": 2,
        "task_scheduling_limit": 10,
        "logsDir": f"{home}/logs",
        "scratchDir": str(home),
        "htcondorPool": htcondor2.param["COLLECTOR_HOST"],
        "htcondorSchedds": {os.environ["OLD_SCHEDD"]: {}},
        "SEC_TOKEN_DIRECTORY": htcondor2.param["SEC_TOKEN_DIRECTORY"],
    },
    "Services": {"DBSHostName": "cmsweb.cern.ch", "MyProxy": "myproxy.cern.ch"},
    "MyProxy": {"serverhostcert": certificate, "serverhostkey": key, "credpath": str(home)},
}
for section, values in sections.items():
    for name, value in values.items():
        setattr(config.section_(section), name, value)


class Creator(TaskAction):
    """Gives every task the same two jobs, through old_dag.py."""

    def execute(self, *_, task, tempDir):
        script = shutil.copy(Path(__file__).with_name("old_dag.py"), f"{tempDir}/dag_bootstrap_startup.sh")
        with tarfile.open(f"{tempDir}/InputFiles.tar.gz", "w:gz") as runtime_files:
            runtime_files.add(script, "old_dag.py")
        name, user = task["tm_taskname"], task["tm_username"]
        folder = f"http://vocms0199.cern.ch/mon/{user}/{name}"
        call = {"subresource": "addwebdir", "workflow": name, "webdirurl": folder}
        self.crabserver.post(api="task", data=urlencode(call))
        ads = {"ReqName": name, "UserHN": user, "UserDN": task["tm_user_dn"], "DbInstance": "prod"}
        job = htcondor2.Submit({f"My.CRAB_{ad}": quote(value) for ad, value in ads.items()})
        return Result(task=task, result=(job, None, []))


def submit(host, instance, config, task, process, *arguments):
    crabserver = CRABRest(host, certificate, key, logger=logging.getLogger(str(process)))
    crabserver.setDbInstance(instance)
    handler = Handler.TaskHandler(task, process, crabserver, config, "handleNewTask", createTempDir=True)
    last = () if task["tm_dry_run"] == "T" else (Handler.DagmanSubmitter,)
    for action in (Handler.MyProxyLogon, Creator, Handler.Uploader, *last):
        handler.addWork(action(config=config, crabserver=crabserver, procnum=process))
    return handler.actionWork(arguments, {})


if __name__ == "__main__":
    home.mkdir(exist_ok=True)
    MasterWorker.STATE_ACTIONS_MAP["SUBMIT"] = (submit, "SUBMITFAILED")
    sys.argv[1:] = ["--config", __file__]
    Main.main()
