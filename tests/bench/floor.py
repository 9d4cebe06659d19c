"""The least that any such service must do: a three-link chain, ending in a bare query, submit and spool."""

import os
import time
from functools import cache

from worker.engine.app import make_app
from worker.settings.loading import load_settings
from worker.store.connection import connect

settings = load_settings()
app = make_app(settings)
redis = connect(settings)

DESCRIPTION = """
universe = scheduler
executable = bootstrap.sh
transfer_input_files = bundle.tar.gz
should_transfer_files = YES
MY.TestStayIdle = true
MY.Floor = {number}
"""


@cache
def schedds():
    os.environ["CONDOR_CONFIG"] = settings.condor_config
    os.chdir(settings.home_path)
    import htcondor2

    return [htcondor2.Schedd(ad) for ad in htcondor2.Collector().locateAll(htcondor2.DaemonType.Schedd)]


@app.task(name="empty")
def empty(number):
    return None


@app.task(name="bare")
def bare(number):
    schedd = schedds()[number % 2]
    import htcondor2

    schedd.query(f"Floor =?= {number}", ["ClusterId"])
    schedd.spool(schedd.submit(htcondor2.Submit(DESCRIPTION.format(number=number)), spool=True))
    redis.publish("floor", time.time())
