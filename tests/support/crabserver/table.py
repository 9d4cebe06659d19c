"""crabserver's table of tasks, and what each call does to it."""

import copy
import json
import re
import time
from collections import Counter
from datetime import UTC, datetime

from tests.support.crabserver.files import FileTables
from tests.support.crabserver.rules import COLUMN_WIDTHS, FLAG_COLUMNS, RestError, execution_error, required

# The columns that `search` shows and `GET workflowdb` does not.
HIDDEN = {
    "clusterid": None,
    "tm_task_warnings": [],
    "tm_user_webdir": None,
    "tm_output_dataset": None,
    "tm_uploaded": "F",
    "tm_num_jobs": 0,
    "tm_dagman_status": "NOT_READY",
}
TIMES = ("tm_start_time", "tm_start_injection", "tm_end_injection")
# The server parses these for `GET workflowdb`. Here, text in one stands for what it cannot parse.
PARSED = ("tm_site_whitelist", "tm_outfiles", "tm_split_args", "tm_arguments", "tm_user_config")
DAY = 86400
# An option of `resubmit2`, its key in tm_arguments, and the column that fills it when it is left out.
RESUBMIT_OPTIONS = (
    ("sitewhitelist", "site_whitelist", "tm_site_whitelist"),
    ("siteblacklist", "site_blacklist", "tm_site_blacklist"),
    ("maxjobruntime", "maxjobruntime", "tm_maxjobruntime"),
    ("maxmemory", "maxmemory", "tm_maxmemory"),
    ("priority", "priority", "tm_priority"),
)


def _user_and_status(row: dict) -> tuple[str, str]:
    return row["tm_username"], row["tm_task_status"]


class Table(FileTables):
    """Each handler is named after its verb and API, and returns the reply's `result`."""

    def __init__(self):
        super().__init__()
        self.rows: dict[str, dict] = {}
        self.statuses: dict[str, list[str]] = {}
        """Every status that each task has had."""

    def insert(self, record: dict, **columns) -> str:
        """Add a row as `crab submit` does."""
        new = {"tm_task_status": "WAITING", "tm_task_command": "SUBMIT", "tw_name": "NotKnownYet"}
        row = copy.deepcopy(record | HIDDEN | new | {"tm_start_time": str(int(time.time()))} | columns)
        self.rows[row["tm_taskname"]] = row
        self.statuses[row["tm_taskname"]] = [row["tm_task_status"]]
        return row["tm_taskname"]

    def record(self, name: str) -> dict:
        return {key: value for key, value in self.rows[name].items() if key not in HIDDEN}

    def get_workflowdb(self, login, workername=None, getstatus=None, limit=None, months=1):
        if None in (workername, getstatus, limit):
            return []
        like = re.escape(workername).replace("%", ".*").replace("_", ".")
        rows = [
            row
            for row in reversed(self.rows.values())  # the limit comes before the sort
            if row["tm_task_status"] == getstatus
            and re.fullmatch(like, row["tw_name"])
            and int(row["tm_start_time"]) > time.time() - months * 30 * DAY
        ][:limit]
        if any(isinstance(row[column], str) for row in rows for column in PARSED):
            raise execution_error()
        return [self.record(row["tm_taskname"]) for row in sorted(rows, key=lambda row: row["tm_start_time"])]

    def post_workflowdb(self, login, subresource="state", workflow=None, status=None, **given):
        if subresource == "process":
            rows = [row for row in self.rows.values() if row["tm_task_status"] == given.get("getstatus")]
            for row in rows[: given.get("limit", 0)]:
                self._set(row, tm_task_status=status, tw_name=given.get("workername"))
            return []
        if subresource == "lumimask":
            raise RestError(400, 302, "Subresource of workflowdb has not been found")
        if workflow not in self.rows:
            raise RestError(400, 303)
        now = str(int(time.time()))
        command = given.get("command")
        columns = {
            "state": {"tm_task_command": command and command.upper()},
            "failure": {"tm_task_failure": given.get("failure"), "tm_end_injection": now},
            "success": {"clusterid": given.get("clusterid"), "tm_end_injection": now},
            "start": {"tm_start_injection": now},
        }[subresource]
        self._set(self.rows[workflow], tm_task_status=status and status.upper(), **columns)
        return []

    def get_task(self, login, **given):
        subresource = required(given, "subresource")
        if subresource == "taskbyddmreqid":
            return [[name] for name, row in self.rows.items() if row["tm_DDM_reqid"] == given.get("ddmreqid")]
        if subresource == "taskbystatus":
            wanted = given.get("username"), given.get("taskstatus")
            return [[wanted[1], name] for name, row in self.rows.items() if _user_and_status(row) == wanted]
        if subresource == "counttasksbyuserandstatus":
            since = time.time() - 60 * int(required(given, "minutes"))
            recent = (row for row in self.rows.values() if int(row["tm_start_time"]) > since)
            return [[*pair, count] for pair, count in Counter(map(_user_and_status, recent)).most_common()]
        row = self._found(required(given, "workflow"))
        if subresource == "webdirprx":
            if not row["tm_user_webdir"]:
                return ["None"]
            cern = re.fullmatch(r"[^@]*@([^.]+)\.cern\.ch", row["tm_schedd"] or "")
            folder = "/".join(row["tm_user_webdir"].rstrip("/").split("/")[-2:])
            return (
                [f"https://cmsweb.cern.ch/scheddmon/{cern[1].replace('vocms', '')}/{folder}"] if cern else []
            )
        shown = {key.lower(): str(value) for key, value in row.items() if not key.startswith("resubmit_")}
        if isinstance(row["tm_user_config"], dict):
            shown["tm_user_config"] = json.dumps(row["tm_user_config"])
        for key in TIMES:
            when = row[key] and datetime.fromtimestamp(int(row[key]), UTC)
            shown[key] = f"{when:%Y-%m-%d %H:%M:%S.%f}" if when else "None"
        return {"desc": {"columns": list(shown)}, "result": list(shown.values())}

    def post_task(self, login, **given):
        subresource = required(given, "subresource")
        row = self._owned(required(given, "workflow"), login)
        if subresource == "addwarning":
            warning = required(given, "warning")
            if warning not in row["tm_task_warnings"]:
                if len(row["tm_task_warnings"]) >= 11:
                    raise RestError(406, 201, "You cannot add more than 10 warnings to a task")
                row["tm_task_warnings"].append(warning)
        elif subresource == "deletewarnings":
            row["tm_task_warnings"] = []
        elif subresource == "updateschedd":
            self._set(row, tm_schedd=required(given, "scheddname"))
        elif subresource == "addwebdir":
            self._set(row, tm_user_webdir=required(given, "webdirurl"))
        elif subresource == "addddmreqid":
            self._set(
                row, tm_DDM_reqid=required(given, "ddmreqid"), tm_task_status=required(given, "taskstatus")
            )
        elif subresource == "addrucioasoinfo":
            row["tm_transfer_container"] = required(given, "transfercontainer")
            row["tm_transfer_rule"] = required(given, "transferrule")
            row["tm_publish_rule"] = given.get("publishrule", "0" * 32)
            row["tm_multipub_rule"] = given.get("multipubrulejson", "{}")
        elif subresource == "addoutputdatasets":
            added = required(given, "outputdatasets")
            row["tm_output_dataset"] = sorted({*(row["tm_output_dataset"] or ()), *added})
        else:
            column, value = required(given, "column"), required(given, "value")
            column = next((own for own in row if own.lower() == column), column)  # Oracle ignores the case.
            numeric = column in ("clusterid", "tm_num_jobs")
            if column not in row or (numeric and not value.isdigit()):
                raise execution_error()
            self._set(row, **{column: int(value) if numeric else value})
        return []

    def get_info(self, login, subresource=None):
        replies = {"version": ["v3.*"], "delegatedn": {"services": [".*"]}}
        return [replies.get(subresource, {"crabserver": "Welcome", "version": "stand-in"})]

    def get_workflow(self, login, username, timestamp):
        since = datetime.fromisoformat(timestamp).replace(tzinfo=UTC).timestamp()
        return [
            [name, row["tm_task_status"], row["tw_name"], row["tm_user_dn"]]
            for name, row in self.rows.items()
            if row["tm_username"] == username and int(row["tm_start_time"]) >= since
        ]

    def delete_workflow(self, login, workflow=None, killwarning=None):
        row = self._owned(workflow, login)
        status = row["tm_task_status"]
        if status in ("SUBMITTED", "KILLFAILED", "RESUBMITFAILED", "FAILED", "KILLED"):
            status = "NEW"
        elif status == "TAPERECALL":
            status = "KILLRECALL"
        elif (status, row["tm_task_command"]) == ("NEW", "SUBMIT"):
            status = "KILLED"
        else:
            raise RestError(400, 40001)
        row["tm_task_warnings"] += [killwarning] if killwarning else []
        self._set(row, tm_task_status=status, tm_task_command="KILL")
        return [{"result": "ok"}]

    def post_workflow(self, login, subresource=None, workflow=None, publication="0", **options):
        row = self._owned(workflow, login)
        status, command = row["tm_task_status"], "SUBMIT"
        if subresource == "proceed":
            if status != "UPLOADED":
                raise execution_error(f"Can only proceed if task is in the UPLOADED status, not {status}.")
            row["tm_dry_run"] = "F"
        elif int(row["tm_start_time"]) < time.time() - 23 * DAY:
            return [{"result": "Resubmission is not possible in the last 7 days of a task's life."}]
        elif status not in ("SUBMITTED", "KILLFAILED", "RESUBMITFAILED", "FAILED", "SUBMITFAILED"):
            raise execution_error(f"You cannot resubmit jobs if the task is in status {status}.")
        elif publication == "1":
            return [{"result": "ok"}]
        elif status != "SUBMITFAILED":
            command = "RESUBMIT"
            options = {name: [] if value == ["empty"] else value for name, value in options.items()}
            filled = {key: options.get(option, row[column]) for option, key, column in RESUBMIT_OPTIONS}
            row["resubmit_jobids"] = options.get("jobids", [])
            row["tm_arguments"] = filled | {"resubmit_jobids": row["resubmit_jobids"]}
            row.update({f"resubmit_{key}": value for key, value in filled.items()})
        self._set(row, tm_task_status="NEW", tm_task_command=command)
        return [{"result": "ok"}]

    def _found(self, name: str) -> dict:
        if name not in self.rows:
            raise execution_error(f"Impossible to find task {name} in the database.")
        return self.rows[name]

    def _owned(self, name: str, login) -> dict:
        row = self._found(name)
        if not login.operator and login.name != row["tm_username"]:
            raise execution_error()  # the 403 is swallowed
        return row

    def _set(self, row: dict, **columns) -> None:
        for column, value in columns.items():
            too_wide = len(str(value)) > COLUMN_WIDTHS.get(column, 10_000)
            no_status = column == "tm_task_status" and not value
            if too_wide or no_status or (column in FLAG_COLUMNS and value not in ("T", "F")):
                raise execution_error()
        row.update(columns)
        if row["tm_task_status"] != self.statuses[row["tm_taskname"]][-1]:
            self.statuses[row["tm_taskname"]].append(row["tm_task_status"])
