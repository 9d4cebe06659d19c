"""What plugins and scripts need. These names keep working in later releases; docs/api.md describes each."""

from importlib import import_module
from typing import TYPE_CHECKING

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
from worker.contracts.artifacts import Artifacts
from worker.contracts.base import Plugin
from worker.contracts.commands import Commands, NameTaken
from worker.contracts.credentials import Credential, Credentials
from worker.contracts.data import DataCatalog, Found
from worker.contracts.deliveries import Delivery, Lost, Pending, Succeeded
from worker.contracts.findings import Finding, Verdict
from worker.contracts.formats import TaskFile, TaskFormat
from worker.contracts.frontend import FrontEnd, WebFile, WebPlace
from worker.contracts.hooks import JobShaper, Listener
from worker.contracts.picking import Choice, Offer, ScheddPicker
from worker.contracts.registry import CREDENTIALS, DATA_CATALOGS, SITE_CATALOGS, SPLITTERS
from worker.contracts.schedds import Gateway
from worker.contracts.services import Services
from worker.contracts.sites import SiteCatalog
from worker.contracts.splitting import Split, SplittingAlgorithm, Stage, check_job_count
from worker.contracts.store import TaskStore, Unreadable
from worker.engine.each_task import only_this_task
from worker.errors import Fail, Refuse, Retry, SettingsError, TaskWorkerError, Wait, quoted
from worker.logs import get_logger
from worker.mistakes import Mistakes
from worker.model import lumis
from worker.model.ads import Ad, Expr, Value
from worker.model.base import Frozen, LumiRanges, dump, load, replace
from worker.model.bulk import in_bulk
from worker.model.dataset import DATASET, DataFile, Dataset, some_of
from worker.model.events import EventKind, TaskEvent
from worker.model.history import JobHistory, job_histories
from worker.model.job_report import FileKind, InputFile, JobReport, OutputFile
from worker.model.jobs import Attempt, JobSpec, JobState, Node, Nodes, Plan, Resources, ShellCommand
from worker.model.needs import QueueNeeds
from worker.model.record import Change, Record, Round, RoundState
from worker.model.request import (
    LOCAL,
    TASK_NAME,
    AdValue,
    DataRequest,
    GpuRequest,
    OutputRequest,
    Payload,
    ResubmitRequest,
    SiteRequest,
    Submitter,
    TaskRequest,
    task_name,
)
from worker.model.states import Command, Status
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
from worker.settings import Settings
from worker.settings.base import Count, NonNegative, PluginSettings, Positive, Seconds, Section
from worker.settings.https import connection_fault, https_client
from worker.settings.published import is_undecided
from worker.store.job_reports import report_of
from worker.store.keys import key_prefix
from worker.store.sandbox import pack_sandbox
from worker.store.sandbox_size import check_sandbox

_FOR_SCRIPTS = {
    "Client": "worker.client.client",
    "Fetched": "worker.client.fetching",
    "Missing": "worker.client.outputs",
    "Output": "worker.client.outputs",
    "Outputs": "worker.client.outputs",
    "TaskView": "worker.client.view",
    "Usage": "worker.client.usage",
    "crabCommand": "worker.cli.multicrab.calls",
    "local_client": "worker.client.local",
}

if TYPE_CHECKING:
    from worker.cli.multicrab.calls import crabCommand
    from worker.client.client import Client
    from worker.client.fetching import Fetched
    from worker.client.local import local_client
    from worker.client.outputs import Missing, Output, Outputs
    from worker.client.usage import Usage
    from worker.client.view import TaskView
else:

    def __getattr__(name: str) -> object:
        """Every plugin imports this module, and none should wait for the client to load."""
        if name not in _FOR_SCRIPTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_FOR_SCRIPTS[name]), name)


__all__ = [
    "CREDENTIALS",
    "DAG",
    "DATASET",
    "DATA_CATALOGS",
    "INPUT",
    "JOBS",
    "LOCAL",
    "MAX_DEPTH",
    "MAX_VALUES",
    "MB",
    "SITE_CATALOGS",
    "SPLITTERS",
    "SUBMISSION",
    "TASK_NAME",
    "Action",
    "Ad",
    "AdValue",
    "Artifacts",
    "Attempt",
    "Change",
    "Choice",
    "Client",
    "Command",
    "Commands",
    "Context",
    "Count",
    "Credential",
    "Credentials",
    "DataCatalog",
    "DataFile",
    "DataRequest",
    "Dataset",
    "Delivery",
    "Done",
    "End",
    "EventKind",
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
    "InputFile",
    "JobHistory",
    "JobReport",
    "JobShaper",
    "JobSpec",
    "JobState",
    "Listener",
    "Lost",
    "LumiRanges",
    "Missing",
    "Mistakes",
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
    "ScheddPicker",
    "Seconds",
    "Section",
    "Services",
    "Settings",
    "SettingsError",
    "ShellCommand",
    "SiteCatalog",
    "SiteRequest",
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
    "all_of",
    "any_of",
    "check_job_count",
    "check_json",
    "check_sandbox",
    "check_toml",
    "connection_fault",
    "convert",
    "crabCommand",
    "dump",
    "equals",
    "fields_of",
    "get_logger",
    "https_client",
    "in_bulk",
    "is_undecided",
    "job_histories",
    "key_prefix",
    "load",
    "local_client",
    "lumis",
    "only_this_task",
    "pack_sandbox",
    "quoted",
    "read_text",
    "read_utf8",
    "replace",
    "report_of",
    "round_for",
    "some_of",
    "task_name",
]
