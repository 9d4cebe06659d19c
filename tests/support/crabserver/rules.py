"""What crabserver accepts, and how it says no."""

import re

TASK = r"[A-Za-z0-9_:-]{1,232}"
WORD = r"[A-Za-z_]{1,20}"
TEXT = r"(?s).{0,1100}"
WORKER = r"[A-Za-z0-9._%-]{1,100}"
USER = r"[A-Za-z0-9_:]{1,100}"
INTEGER = r"-?\d+"
RULE = r"[A-Za-z0-9]{32}"
SITE = r"empty|T[0-3][A-Za-z0-9_*]+"
STORAGE = r"T[0-3]_[A-Z]{2}(_[A-Za-z0-9]+)+"
JOB = r"\d+(-\d+)?"
CHECKSUM = r"[A-Za-z0-9-]+"

# For each verb and API, the parameters that it knows. A name that ends in "*" may be repeated.
PARAMETERS = {
    ("GET", "workflowdb"): {"workername": WORKER, "getstatus": WORD, "limit": INTEGER, "months": INTEGER},
    ("POST", "workflowdb"): {
        "subresource": "state|start|failure|success|process|lumimask",
        "workflow": TASK,
        "status": WORD,
        "command": WORD,
        "getstatus": WORD,
        "failure": TEXT,
        "workername": WORKER,
        "limit": INTEGER,
        "clusterid": INTEGER,
    },
    ("GET", "task"): {
        "subresource": "search|webdirprx|taskbyddmreqid|taskbystatus|counttasksbyuserandstatus",
        "workflow": TASK,
        "ddmreqid": RULE,
        "username": USER,
        "taskstatus": WORD,
        "minutes": r"\d+",
    },
    ("POST", "task"): {
        "subresource": "updateschedd|addwarning|deletewarnings|edit|addddmreqid|addwebdir|addoutputdatasets"
        "|addrucioasoinfo",
        "workflow": TASK,
        "scheddname": r"[\w.-]+[@.][\w.-]+\.[A-Za-z]{2,6}",
        "warning": TEXT,
        "column": r"[a-z_]{1,50}",
        "value": r".{0,10000}",
        "ddmreqid": RULE,
        "taskstatus": WORD,
        "webdirurl": r"(https?://)?[a-z0-9.-]+\.[a-z.]{2,6}[\w /:.-]*",
        "outputdatasets*": r".*",
        "transfercontainer": r"/[\w-]{1,99}/[\w.-]{1,199}/[A-Z-]{1,50}",
        "transferrule": RULE,
        "publishrule": RULE,
        "multipubrulejson": r".{0,10000}",
    },
    ("GET", "cache"): {
        "subresource": "upload|download|retrieve",
        "objecttype": "sandbox|runtimefiles|twlog|clientlog|debugfiles",
        "taskname": TASK,
        "username": USER,
        "tarballname": r"[\w.:?/=-]{1,255}",
        "clientmethod": "get_object|head_object",
    },
    ("GET", "info"): {"subresource": "version|delegatedn"},
    ("GET", "workflow"): {"username": USER, "timestamp": r"\d{4}-\d\d-\d\d"},
    ("POST", "workflow"): {
        "subresource": "resubmit2|proceed",
        "workflow": TASK,
        "publication": "0|1",
        "jobids*": r"empty|\d+(-\d+)?",
        "sitewhitelist*": SITE,
        "siteblacklist*": SITE,
        "maxjobruntime": INTEGER,
        "maxmemory": INTEGER,
        "priority": INTEGER,
    },
    ("PUT", "filemetadata"): {
        "taskname": TASK,
        "jobid": JOB,
        "outtype": "EDM|LOG|TFILE|FAKE|POOLIN|DQM",
        "outlfn": r"(/[\w.-]+)+/?",
        "outfileruns*": r"\d+",
        "outfilelumis*": r"\d+(,\d+)*|\d+:(\d+|None)(,\d+:(\d+|None))*",
        "publishdataname": r"[\w.-]{1,400}",
        "outdatasetname": r"(?=.{,500}$)/[A-Za-z][\w-]*/([A-Za-z0-9.]+|[\w-]+)-[\w.-]+-[0-9a-f]+/USER",
        "appver": r"CMSSW[\w-]{,250}",
        "acquisitionera": TASK,
        **dict.fromkeys(("outlocation", "outtmplocation"), STORAGE),
        **dict.fromkeys(("checksummd5", "checksumadler32"), CHECKSUM),
        **dict.fromkeys(("outsize", "events", "checksumcksum", "directstageout"), INTEGER),
    },
    ("PUT", "fileusertransfers"): {
        "job_id": JOB,
        **dict.fromkeys(("id", "username", "taskname", "type", "transfer_state", "publication_state"), ".*"),
        **dict.fromkeys(("source", "source_lfn", "destination", "destination_lfn"), ".*"),
        **dict.fromkeys(("filesize", "publish", "job_retry_count", "start_time"), INTEGER),
    },
    ("POST", "filetransfers"): {
        "subresource": "acquirePublication|updateTransfers",
        "asoworker": WORKER,
        "list_of_ids": ".*",
        "list_of_transfer_state": ".*",
    },
    ("DELETE", "workflow"): {"workflow": TASK, "killwarning": TEXT},
}

COLUMN_WIDTHS = {"tm_dagman_status": 20, "tm_user_webdir": 1000, "clusterid": 10, "tm_num_jobs": 6}
FLAG_COLUMNS = ("tm_uploaded", "tm_publication", "tm_dry_run")


class RestError(Exception):
    def __init__(self, http: int, code: int | None, info: str | None = None):
        super().__init__(http, code, info)
        self.http, self.code, self.info = http, code, info


def execution_error(info: str | None = None) -> RestError:
    return RestError(500, 403, info)


def checked(verb: str, api: str, given: dict[str, list[str]]) -> dict:
    if not any(api == known for _, known in PARAMETERS):
        raise RestError(404, 207)
    if (verb, api) not in PARAMETERS:
        raise RestError(405, 204)
    rules = PARAMETERS[verb, api]
    values = {}
    for name, texts in given.items():
        many = f"{name}*" in rules
        pattern = rules.get(f"{name}*" if many else name)
        if pattern is None:
            raise RestError(400, 302, f"Excess arguments: {name}")
        if (len(texts) > 1 and not many) or not all(re.fullmatch(pattern, t, re.ASCII) for t in texts):
            raise RestError(400, 302, f"Incorrect '{name}' parameter")
        values[name] = texts if many else int(texts[0]) if pattern == INTEGER else texts[0]
    return values


def required(values: dict, name: str):
    if not values.get(name):
        raise RestError(400, 302, f"{name} is missing")
    return values[name]
