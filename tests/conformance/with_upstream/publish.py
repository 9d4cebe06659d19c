"""Runs one cycle of upstream's Publisher. This file is also its configuration, which it imports."""

import os

from WMCore.Configuration import Configuration

certificate, key = os.environ["X509_USER_CERT"], os.environ["X509_USER_KEY"]
config = Configuration()
sections = {
    "General": {
        "asoworker": "schedd",
        "instance": "prod",
        "serviceCert": certificate,
        "serviceKey": key,
        "logsDir": os.path.abspath("publisher"),
        "taskFilesDir": os.path.abspath("publisher-files") + "/",
        "pollInterval": 0,
        "block_closure_timeout": 3600,
        "max_files_per_block": 100,
        "max_slaves": 1,
        "skipUsers": [],
    },
    "REST": {"instance": "prod", "cert": certificate, "key": key},
    "TaskPublisher": {
        "cert": certificate,
        "key": key,
        "DBShost": "cmsweb.cern.ch",
        "dryRun": False,
        "logMsgFormat": "%(asctime)s:%(levelname)s: %(message)s",
        "doomedMigrationsMaxFail": 1,
        "doomedMigrationsMinDays": 1,
    },
}
for section, values in sections.items():
    for name, value in values.items():
        setattr(config.section_(section), name, value)

if __name__ == "__main__":
    from Publisher.PublisherMaster import Master

    Master(confFile=__file__, sequential=True, console=True).algorithm()
