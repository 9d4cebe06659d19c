"""Describes worker.api and worker.testing in Markdown. A name with no section or no docstring is an error."""

import inspect
import re
import sys
from enum import Enum

from worker import api, testing
from worker.cli.reference import field_strings, strings_in

SECTIONS = {
    "Scripts": (
        "For a program that submits and follows tasks. [The client](client.md) has examples.",
        "Client local_client TaskView Usage Outputs Output Missing Fetched "
        "Campaign BySample CampaignView SampleView crabCommand",
    ),
    "What every plugin is given": (
        "The base class of plugins, and the services that it holds.",
        """Plugin Services Commands NameTaken TaskStore Unreadable Artifacts key_prefix CREDENTIALS
        DATA_CATALOGS FRONTENDS SITE_CATALOGS SPLITTERS Finding Verdict""",
    ),
    "Ways to stop": (
        "What a plugin raises. Users read the message.",
        "Refuse Retry Wait Fail SettingsError TaskWorkerError Mistakes quoted some_of",
    ),
    "Actions": (
        "The steps of a chain, and periodic work.",
        """Action Context Done NextRound End INPUT JOBS DAG SUBMISSION round_for reruns_for RecurringAction
        only_this_task""",
    ),
    "Shapers, listeners and deliveries": (
        "The hooks, which are used as soon as they are installed.",
        """JobShaper Listener TaskEvent EventKind Delivery Succeeded Pending Lost outputs result_files
        DamagedResult""",
    ),
    "Data catalogues and splitters": (
        "They find a task's input, and cut it into jobs.",
        """DataCatalog Found Dataset DataFile DATASET file_names file_lists usable_input SplittingAlgorithm
        Split Stage check_job_count LumiRanges lumis""",
    ),
    "Sites, schedds and credentials": (
        "They decide where a task runs, and with which proxy.",
        "SiteCatalog SiteRules local_elements ScheddPicker Offer Choice Credentials Credential",
    ),
    "Task formats and front ends": (
        "They turn a user's file, or another service's record, into a TaskRequest.",
        """TaskFormat TaskFile task_name TASK_NAME admitted chosen_splitter check_site_lists runtime_for
        share_of is_undecided pack_sandbox check_sandbox FrontEnd WebFile WebPlace files_to_run_a_job""",
    ),
    "A task's request": (
        "What the user has asked for.",
        """TaskRequest Submitter Payload GpuRequest Resources DataRequest SiteRequest OutputRequest AdValue
        MergeRequest SandboxSources Label LOCAL ResubmitRequest""",
    ),
    "A task's state": (
        "How far a task and its jobs have got.",
        """Record Status Command Change Round RoundState from_ranges Plan JobSpec ShellCommand QueueNeeds
        NOTHING_RUNS
        job_histories JobHistory JobState Node Nodes Attempt report_of JobReport InputFile OutputFile
        FileKind""",
    ),
    "The ledger": (
        "Which input has been read, and by which job. [Outputs](outputs.md) has the rules.",
        "ledger_of Ledger evidence_of Evidence input_of work",
    ),
    "Settings": (
        "For a plugin's own table. [Settings](settings.md) lists the keys of ours.",
        """Settings PluginSettings Section Count Positive NonNegative Seconds HttpsUrl Name NAME CatalogChoice
        CredentialChoice""",
    ),
    "HTCondor": (
        "For a plugin that calls a schedd, through `services.condor`.",
        "Gateway Ad Value Expr equals all_of any_of",
    ),
    "Utilities": (
        "Records, users' files, other services, the log and the time.",
        """Frozen replace dump load convert fields_of read_text read_utf8 check_json check_toml MAX_DEPTH
        MAX_VALUES MB pack_into in_bulk https_client connection_fault file_system LastGood get_logger clock
        DAY""",
    ),
    "Testing a plugin": ("From `worker.testing`.", "Trial"),
}

# Of these classes and modules, the API has only the members named here. The others are the engine's own.
ONLY = {
    "Record": """name user origin created updated expires status ended failure jobs_failed note warnings
        counts rounds live_rounds schedd artifacts groups excused killed_jobs incomplete_jobs recovered_as
        recovers revision kill resubmits proceeded frontend with_event with_warnings""",
    "Round": """number plan size stage reason state schedd cluster bundle description sandbox spooled_at
        ended_at transfers_given_up live""",
    "Node": "asked state site condor_id attempts since note",
    "Ledger": "tasks selected covered missing doubled complete owed verdict",
    "Evidence": "record request jobs input specs reports lost accepted probes given may_have_stored",
    "SiteRules": "choose",
    "LastGood": "get is_fresh remember",
    "Settings": "home_path uses_local_pool uses_existing_pool of retry_policy",
    "CatalogChoice": "",
    "CredentialChoice": "",
    "clock": "now",
    "work": "Work Source GENERATED WHOLE Input total without common lumis_of files_of",
    "work.Input": "given read",
    "lumis": """Range ranges_of tidy union intersection difference overlap count spell parse_mask
        mask_from_crabserver parse_run_range Selection MAX_NUMBER WHOLE_RUN EVENTS_PER_LUMI""",
    "file_names": "place_of Place each_once fault_of FILE_PREFIX PATTERN",
    "file_lists": "list_named lines_of name_in exclusions",
    "outputs": " ".join(api.outputs.__all__),
}
HIDDEN = {
    "Attempt.awaited",
    "Client.enqueue",
    "Client.hand_over",
    "Client.settings_for_jobs",
    "Client.services",
    "Context.task",
    "Done.applied_to",
    "Gateway.rationed",
}

BORROWED = {"replace": "`replace(record, **fields)` returns a changed copy of a frozen record."}


def sections():
    homes = {name: module for module in (api, testing) for name in module.__all__}
    placed = [name for _, names in SECTIONS.values() for name in names.split()]
    if sorted(placed) != sorted(homes):
        raise ValueError(f"Each name needs one section: {sorted({*placed} ^ {*homes})}")
    yield "| Section | Holds |\n|---|---|"
    for title, (_, names) in SECTIONS.items():
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        yield f"| [{title}](#{anchor}) | {', '.join(f'`{name}`' for name in names.split()[:4])}" + (
            ", … |" if names.split()[4:] else " |"
        )
    yield ""
    for title, (about, names) in SECTIONS.items():
        yield f"## {title}\n\n{about}\n"
        for name in names.split():
            yield from _entry(name, getattr(homes[name], name))


def _entry(name, thing):
    text = BORROWED.get(name) or _about(name, thing, sys.modules.get(api._modules().get(name)))
    if not text:
        raise ValueError(f"{name} is not documented")
    yield f"### `{_signature(name, thing) if inspect.isfunction(thing) else name}`\n\n{text}\n"
    members = _of_module(name, thing) if inspect.ismodule(thing) else _of_class(name, thing)
    if lines := "".join(f"{line}\n" for line in members):
        yield lines


def _about(name, thing, module):
    if inspect.ismodule(thing) or (getattr(thing, "__name__", None) == name and callable(thing)):
        own = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
        return own and not own.startswith(f"{name}(") and _line(own)
    return strings_in(inspect.getsource(module)).get(name)


def _of_module(name, module):
    for member in ONLY[name].split():
        thing = getattr(module, member)
        head = _signature(member, thing) if inspect.isfunction(thing) else member
        yield _item(head, _about(member, thing, module))
        yield from (f"  {line}" for line in _of_class(f"{name}.{member}", thing))


def _of_class(name, kind):
    if not (inspect.isclass(kind) and kind.__module__.startswith("worker")):
        return
    if issubclass(kind, Enum):
        yield "- " + ", ".join(f"`{member.name}`" for member in kind)
        return

    def is_shown(member):
        if name in ONLY:
            return member in ONLY[name].split()
        return member[0] != "_" and f"{name}.{member}" not in HIDDEN

    strings, fields = field_strings(kind), list(filter(is_shown, inspect.get_annotations(kind)))
    if plain := [f"`{field}`" for field in fields if field not in strings]:
        yield "- " + ", ".join(plain)
    yield from (_item(field, strings[field]) for field in fields if field in strings)
    inherited = vars(kind.__base__) if name in ("Settings", "Client") else {}
    for member, thing in {**inherited, **({} if name == "Settings" else vars(kind))}.items():
        function = getattr(thing, "fget", None) or getattr(thing, "func", thing)
        if not (is_shown(member) and inspect.isfunction(function)):
            continue
        # A protocol's methods without a docstring serve only our own actions.
        if function.__doc__ or not getattr(kind, "_is_protocol", False):
            yield _item(_signature(member, thing) if function is thing else member, function.__doc__)


def _item(head, text):
    return f"- `{head}`" + (f": {_line(text)}" if text else "")


def _signature(name, function):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"=(Ellipsis|<function .*?>)", "=...", str(inspect.Signature(bare)))


def _line(text):
    return " ".join(text.split())
