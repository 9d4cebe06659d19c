"""Calls with crabserver's answers. Tests put them to the stand-in, and `make conformance` to the real one.

They are made in order, by the owner of a task that can be neither killed nor resubmitted.
"""

ACCEPTED, INVALID, FAILED = (200, "100"), (400, "302"), (500, "403")


def exchanges(task: str) -> list[tuple[str, str, dict, tuple[int, str]]]:
    """Return each call's verb, API and parameters, with its HTTP status and X-REST-Status."""
    return [*_of_tasks(task), *_of_files(task)]


def _of_tasks(task):
    state = {"subresource": "state", "status": "QUEUED"}
    posts = [
        ("workflowdb", state | {"extra": "1"}, INVALID),
        ("workflowdb", state | {"command": ""}, INVALID),
        ("workflowdb", state | {"workflow": "unknown"}, (400, "303")),
        ("workflowdb?limit=1", state, (405, "203")),
        ("workflowdb", {"subresource": "process", "workername": "celery@host"}, INVALID),
        ("workflowdb", {"subresource": "success", "status": "SUBMITTED", "clusterid": "12.0"}, INVALID),
        ("workflowdb", {"subresource": "failure", "status": "FAILED", "failure": "x" * 1101}, INVALID),
        ("task", {"subresource": "updateschedd", "scheddname": "x@localhost"}, INVALID),
        ("task", {"subresource": "updateschedd", "scheddname": "example.org"}, INVALID),
        ("task", {"subresource": "addwebdir", "webdirurl": "http://127.0.0.1/a/b"}, INVALID),
        ("task", {"subresource": "addwebdir", "webdirurl": "http://web.localhost/~a/b"}, INVALID),
        ("task", {"subresource": "deletewarnings"}, ACCEPTED),
        *(("task", {"subresource": "addwarning", "warning": word}, ACCEPTED) for word in "abcdefghijk"),
        ("task", {"subresource": "addwarning", "warning": "the twelfth"}, (406, "201")),
        ("task", {"subresource": "addwarning", "warning": "a"}, ACCEPTED),
        ("task", {"subresource": "addwarning", "warning": ""}, INVALID),
        ("task", {"subresource": "addoutputdatasets"}, INVALID),
        ("task", {"subresource": "edit", "column": "no_such_column", "value": "1"}, FAILED),
        ("workflow", {"subresource": "proceed"}, FAILED),
        ("workflow", {"subresource": "resubmit2"}, FAILED),
        ("cache", {}, (405, "204")),
        ("nothing", {}, (404, "207")),
    ]
    named = [("POST", api, {"workflow": task} | data, answer) for api, data, answer in posts]
    return [*named, ("DELETE", "workflow", {"workflow": task}, (400, "40001"))]


def _of_files(task):
    lfn = "/store/user/alice/out_1.root"
    file = {"taskname": task, "jobid": "1", "outtype": "EDM", "outlfn": lfn, "outsize": 1, "events": 1}
    file |= {"checksumadler32": "0", "checksumcksum": 0, "checksummd5": "0", "appver": "CMSSW_none"}
    file |= {"outlocation": "T2_XX_A", "outtmplocation": "T2_XX_A", "acquisitionera": "null"}
    file |= {"publishdataname": "tag-0", "outdatasetname": "/Primary/alice-tag-0/USER"}
    transfer = {"id": "a1", "username": "alice", "taskname": task, "job_id": "1", "job_retry_count": 0}
    transfer |= {"source": "T2_XX_A", "destination": "T2_XX_A", "source_lfn": lfn, "destination_lfn": lfn}
    transfer |= {"type": "output", "filesize": 1, "start_time": 1, "publish": 0}
    transfer |= {"transfer_state": "NEW", "publication_state": "NEW"}
    update = {"subresource": "updateTransfers", "list_of_ids": "a1", "list_of_transfer_state": "DONE"}
    files = [
        ({}, ACCEPTED),
        ({"outfileruns": [1, 2], "outfilelumis": ["1:10,2:0", "5:1"]}, ACCEPTED),
        ({"outfileruns": [1], "outfilelumis": ["1-5"]}, INVALID),
        ({"outfileruns": [1], "outfilelumis": [""]}, INVALID),
        ({"outfileruns": [1]}, INVALID),
        ({"outlfn": "root://host//a.root_1"}, INVALID),
        ({"outlfn": "MCFakeFile_1"}, INVALID),
        ({"outtmplocation": "unknown"}, INVALID),
        ({"outdatasetname": "/1st/alice-tag-0/USER"}, INVALID),
        ({"appver": "none"}, INVALID),
        ({"taskname": "unknown"}, (400, "303")),
    ]
    return [
        *(("PUT", "filemetadata", file | changes, answer) for changes, answer in files),
        ("PUT", "filemetadata", {key: file[key] for key in file if key != "checksummd5"}, INVALID),
        ("PUT", "fileusertransfers", transfer, ACCEPTED),
        ("PUT", "fileusertransfers", transfer, (400, "305")),
        ("POST", "filetransfers", update, INVALID),
        ("POST", "filetransfers", update | {"asoworker": "schedd"}, ACCEPTED),
        ("POST", "filetransfers", update | {"asoworker": "schedd", "list_of_ids": "unknown"}, ACCEPTED),
    ]


def differences(client, task: str) -> list[str]:
    """Return the calls that a server answers otherwise."""
    found = []
    for verb, api, data, expected in exchanges(task):
        reply = client.request(verb, api, data=data)
        if (answer := (reply.status_code, reply.headers.get("X-REST-Status"))) != expected:
            found.append(f"{verb} {api} {str(data)[-200:]}: {answer}, not {expected}")
    return found
