"""All that plugins and scripts import. docs/api.md describes each name, and later releases keep it.

A name's module is loaded only when the name is first asked for. Every command loads our plugins' settings,
which import this module, and must not wait for HTCondor's bindings or the client because of that.
"""

import ast
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worker import clock, file_lists
    from worker.cli.multicrab.calls import crabCommand
    from worker.client.campaign import BySample, Campaign
    from worker.client.client import Client
    from worker.client.fetch import Fetched
    from worker.client.local import local_client
    from worker.client.view import TaskView, Usage
    from worker.condor.writer import all_of, any_of, equals
    from worker.contracts.actions import (
        DAG,
        INPUT,
        JOBS,
        SUBMISSION,
        Action,
        Context,
        Done,
        End,
        NextRound,
        RecurringAction,
        round_for,
    )
    from worker.contracts.base import Finding, Plugin, Verdict
    from worker.contracts.condor import Gateway, Offer
    from worker.contracts.frontend import FrontEnd, WebFile, WebPlace
    from worker.contracts.hooks import Delivery, JobShaper, Listener, Lost, Pending, Succeeded
    from worker.contracts.plugins import (
        Choice,
        Credential,
        Credentials,
        DataCatalog,
        Found,
        ScheddPicker,
        SiteCatalog,
        Split,
        SplittingAlgorithm,
        Stage,
        TaskFile,
        TaskFormat,
        check_job_count,
    )
    from worker.contracts.registry import CREDENTIALS, DATA_CATALOGS, FRONTENDS, SITE_CATALOGS, SPLITTERS
    from worker.contracts.services import Commands, NameTaken, Services
    from worker.contracts.storage import Artifacts, TaskStore, Unreadable
    from worker.engine.admission import admitted, chosen_splitter, runtime_for
    from worker.engine.campaign_view import CampaignView, SampleView
    from worker.engine.each_task import only_this_task
    from worker.engine.reruns import reruns_for
    from worker.engine.usable_input import usable_input
    from worker.errors import Fail, Mistakes, Refuse, Retry, SettingsError, TaskWorkerError, Wait, quoted
    from worker.logs import get_logger
    from worker.model import file_names, lumis, outputs, work
    from worker.model.ads import Ad, Expr, Value
    from worker.model.base import DAY, Frozen, LumiRanges, dump, load, replace
    from worker.model.bulk import in_bulk
    from worker.model.dataset import DATASET, DataFile, Dataset, some_of
    from worker.model.events import EventKind, TaskEvent
    from worker.model.history import JobHistory, job_histories
    from worker.model.job_report import FileKind, InputFile, JobReport, OutputFile
    from worker.model.jobs import (
        Attempt,
        JobSpec,
        JobState,
        Node,
        Nodes,
        Plan,
        QueueNeeds,
        Resources,
        ShellCommand,
        from_ranges,
    )
    from worker.model.ledger import Evidence, Ledger
    from worker.model.record import Change, Record, Round, RoundState
    from worker.model.request import (
        LOCAL,
        TASK_NAME,
        AdValue,
        DataRequest,
        GpuRequest,
        Label,
        MergeRequest,
        OutputRequest,
        Payload,
        ResubmitRequest,
        SandboxSources,
        SiteRequest,
        Submitter,
        TaskRequest,
        task_name,
    )
    from worker.model.run_time import share_of
    from worker.model.states import NOTHING_RUNS, Command, Status
    from worker.reading import (
        MAX_DEPTH,
        MAX_VALUES,
        MB,
        check_json,
        check_toml,
        convert,
        fields_of,
        read_text,
        read_utf8,
    )
    from worker.results.outputs import Missing, Output, Outputs
    from worker.settings import Settings
    from worker.settings.base import Count, HttpsUrl, NonNegative, PluginSettings, Positive, Seconds, Section
    from worker.settings.core import CatalogChoice, CredentialChoice
    from worker.settings.https import connection_fault, https_client
    from worker.settings.published import is_undecided
    from worker.settings.sites import NAME, Name
    from worker.sites.queues import local_elements
    from worker.sites.site_lists import SiteRules, check_site_lists
    from worker.store.bundle import files_to_run_a_job, pack_into
    from worker.store.keys import key_prefix
    from worker.store.last_good import LastGood
    from worker.store.ledger import evidence_of, input_of, ledger_of
    from worker.store.remote_artifacts import file_system
    from worker.store.results import DamagedResult, report_of, result_files
    from worker.store.sandbox import check_sandbox, pack_sandbox
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(_modules()[name], fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__


@cache
def _modules() -> dict[str, str]:
    """Return the module of each name. It is read from the imports above, which only type checkers run."""
    [block] = (node for node in ast.parse(Path(__file__).read_bytes()).body if isinstance(node, ast.If))
    statements = (node for node in block.body if isinstance(node, ast.ImportFrom))
    return {alias.name: str(node.module) for node in statements for alias in node.names}


__all__ = [
    "CREDENTIALS",
    "DAG",
    "DATASET",
    "DATA_CATALOGS",
    "DAY",
    "FRONTENDS",
    "INPUT",
    "JOBS",
    "LOCAL",
    "MAX_DEPTH",
    "MAX_VALUES",
    "MB",
    "NAME",
    "NOTHING_RUNS",
    "SITE_CATALOGS",
    "SPLITTERS",
    "SUBMISSION",
    "TASK_NAME",
    "Action",
    "Ad",
    "AdValue",
    "Artifacts",
    "Attempt",
    "BySample",
    "Campaign",
    "CampaignView",
    "CatalogChoice",
    "Change",
    "Choice",
    "Client",
    "Command",
    "Commands",
    "Context",
    "Count",
    "Credential",
    "CredentialChoice",
    "Credentials",
    "DamagedResult",
    "DataCatalog",
    "DataFile",
    "DataRequest",
    "Dataset",
    "Delivery",
    "Done",
    "End",
    "EventKind",
    "Evidence",
    "Expr",
    "Fail",
    "Fetched",
    "FileKind",
    "Finding",
    "Found",
    "FrontEnd",
    "Frozen",
    "Gateway",
    "GpuRequest",
    "HttpsUrl",
    "InputFile",
    "JobHistory",
    "JobReport",
    "JobShaper",
    "JobSpec",
    "JobState",
    "Label",
    "LastGood",
    "Ledger",
    "Listener",
    "Lost",
    "LumiRanges",
    "MergeRequest",
    "Missing",
    "Mistakes",
    "Name",
    "NameTaken",
    "NextRound",
    "Node",
    "Nodes",
    "NonNegative",
    "Offer",
    "Output",
    "OutputFile",
    "OutputRequest",
    "Outputs",
    "Payload",
    "Pending",
    "Plan",
    "Plugin",
    "PluginSettings",
    "Positive",
    "QueueNeeds",
    "Record",
    "RecurringAction",
    "Refuse",
    "Resources",
    "ResubmitRequest",
    "Retry",
    "Round",
    "RoundState",
    "SampleView",
    "SandboxSources",
    "ScheddPicker",
    "Seconds",
    "Section",
    "Services",
    "Settings",
    "SettingsError",
    "ShellCommand",
    "SiteCatalog",
    "SiteRequest",
    "SiteRules",
    "Split",
    "SplittingAlgorithm",
    "Stage",
    "Status",
    "Submitter",
    "Succeeded",
    "TaskEvent",
    "TaskFile",
    "TaskFormat",
    "TaskRequest",
    "TaskStore",
    "TaskView",
    "TaskWorkerError",
    "Unreadable",
    "Usage",
    "Value",
    "Verdict",
    "Wait",
    "WebFile",
    "WebPlace",
    "admitted",
    "all_of",
    "any_of",
    "check_job_count",
    "check_json",
    "check_sandbox",
    "check_site_lists",
    "check_toml",
    "chosen_splitter",
    "clock",
    "connection_fault",
    "convert",
    "crabCommand",
    "dump",
    "equals",
    "evidence_of",
    "fields_of",
    "file_lists",
    "file_names",
    "file_system",
    "files_to_run_a_job",
    "from_ranges",
    "get_logger",
    "https_client",
    "in_bulk",
    "input_of",
    "is_undecided",
    "job_histories",
    "key_prefix",
    "ledger_of",
    "load",
    "local_client",
    "local_elements",
    "lumis",
    "only_this_task",
    "outputs",
    "pack_into",
    "pack_sandbox",
    "quoted",
    "read_text",
    "read_utf8",
    "replace",
    "report_of",
    "reruns_for",
    "result_files",
    "round_for",
    "runtime_for",
    "share_of",
    "some_of",
    "task_name",
    "usable_input",
    "work",
]
