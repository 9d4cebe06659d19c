"""What a physicist does with `crab`, and what she must see."""

import re
import subprocess

from tests.conformance import dbs, front
from tests.conformance.user import User
from tests.conformance.world import AT_CERN, CRABSERVER, ELSEWHERE, STORAGE_SITE, WORK
from tests.support.crabserver.exchanges import differences
from tests.support.waiting import eventually
from worker.api import Status, https_client, replace
from worker.services import Services
from worker.settings.core import CertificateSettings
from worker.settings.loading import load_settings

BY_FILE = {"Data_splitting": "FileBased", "Data_unitsPerJob": 2}
BY_LUMI = {"Data_splitting": "LumiBased", "Data_unitsPerJob": 10}
HASH = "5a" * 16
"""The toy cmsRun's."""


def job(number, state, retries=r"\d+", code=r"\S+", runtime=r"[\d:]+"):
    """A line of `crab status --long`."""
    return rf"^ *{number} {state} +T\d_\w+ +{runtime} +\d+ +\d+ +{retries} +0 +[\d:]+ +{code}$"


def lumis(first, last):
    return re.escape(f'{{"1": [[{first}, {last}]]}}')


def analysis(alice: User):
    at, status = "-d crab_lumis", "crab status -d crab_lumis"
    alice.configures(
        "lumis", {"needsMB": {"2": 2400}, "fails": {"3": 8006}}, General_transferLogs=True, **BY_LUMI
    )
    alice.checks("submit (LumiBased)", "crab submit lumis.py", "Task name")
    alice.waits_for_the_end("lumis")
    alice.checks("status", status, r"server:\sSUBMITTED", "failed.*2/4", "finished.*2/4")
    table = job(1, "finished"), job(2, "failed", 0, 8030), "Site Summary"
    alice.checks("status --long --summary", f"{status} --long --summary", *table)
    alice.checks("status --verboseErrors", f"{status} --verboseErrors", "too little memory", "told to fail")
    alice.checks("resubmit --jobids --maxmemory", f"crab resubmit {at} --jobids 2 --maxmemory 2400", "sent")
    alice.waits_for_the_end("lumis")
    alice.checks("status after it", f"{status} --long", job(2, "finished", 1, 0), job(3, "failed", 0, 8006))
    alice.types(f"crab resubmit {at} --maxmemory 9000")
    alice.waits_for_the_end("lumis")
    alice.checks(
        "status after a refused resubmit", status, "RESUBMITFAILED", "above the limit", "finished.*3/4"
    )
    alice.checks("resubmit (all failed jobs)", f"crab resubmit {at}", "request sent")
    alice.waits_for_the_end("lumis")
    table = r"server:\sSUBMITTED", job(2, "finished", 1), job(3, "failed", 1)
    alice.checks("status after the second resubmit", f"{status} --long", *table)
    line = f"crab getlog --short {at} --jobids 2 && cat crab_lumis/results/job_out.2.*"
    alice.checks("getlog --short (schedd at CERN)", line, "job 2, 2000 MB", "job 2, 2400 MB")
    alice.checks("getlog", f"crab getlog {at}", "Retrieving 3 files", "All files successfully")
    alice.checks("getoutput", f"crab getoutput {at}", "Retrieving 6 files", "All files successfully")
    line = f"crab report {at} && cat crab_lumis/results/notFinishedLumis.json"
    alice.checks("report", line, "files processed: 3", "events read: 300", "EDM files: 300", lumis(21, 30))


def publication(alice: User):
    at, dataset = "-d crab_pub", f"/Toy/alice-v1-{HASH}/USER"
    alice.submits("pub", {"fails": {"3": 8006}}, Data_outputDatasetTag="v1", **BY_LUMI)
    alice.waits_for_the_end("pub")
    alice.world.publish()
    files = [file for block in dbs.blocks(dataset) for file in block["files"]]
    found = sorted(lumi["lumi_section_num"] for file in files for lumi in file["file_lumi_list"])
    alice.judges(
        "the Publisher sends DBS the finished lumis", found == [*range(1, 21), *range(31, 41)], found
    )
    sent = [f"{file['check_sum']} {file['file_size']} {file['event_count']}" for file in files]
    stored = [(WORK / "storage" / file["logical_file_name"][1:]).read_bytes() for file in files]
    true = [subprocess.check_output("cksum", input=content).decode().strip() + " 100" for content in stored]
    alice.judges("with each file's cksum, size and events", files and sent == true, (sent, true))
    origins = {
        (b["block"]["origin_site_name"], b["dataset_conf_list"][0]["pset_hash"]) for b in dbs.blocks(dataset)
    }
    alice.judges("with the site and the configuration's hash", origins == {(STORAGE_SITE, HASH)}, origins)
    text = alice.checks("status shows the publication", f"crab status {at}", r"done.*75\.0%", dataset)
    alice.judges("and no warning about it", "Data.publication" not in text)
    text = alice.checks("recover (LumiBased)", f"crab recover {at}", "submitted recovery task")
    recovery = re.search(r"submitted recovery task \S+?_crab_(\S+)", text)[1]
    alice.waits_for_the_end(recovery)
    alice.world.publish()
    line = f"crab report -d crab_{recovery} && cd crab_{recovery}/results && grep '' *Lumis.json"
    done = f"^processedLumis.json:{lumis(21, 30)}", f"^outputDatasetsLumis.json:.*{lumis(1, 40)}"
    alice.checks("the recovery does what was left, and completes the dataset", line, *done)


def skipping(alice: User):
    at = "-d crab_skips"
    alice.submits("skips", {"skips": [2]}, Data_publication=False, **BY_FILE)
    alice.waits_for_the_end("skips")
    told = "finished.*2/2", r"scheduler:\s+FAILED", r"job\(s\) 1 did not read", r"Missing: 1 file.*f2\.root"
    alice.checks("status names input that a finished job has skipped", f"crab status {at}", *told)
    line = f"crab status {at} | grep -o 'https[^ ]*/missing.txt' | xargs curl -fsS --cert $X509_USER_PROXY"
    alice.checks("and its link lists that input", line, "^/store/data/Toy/f2.root all$")
    line = f"crab report {at} && cd crab_skips/results && grep '' processed*.json"
    done = "files processed: 3", r"\[\[1, 10\], \[21, 40\]\]", r"^processedFiles.json:.*f1\.root"
    text = alice.checks("report (a skipped file)", line, *done)
    alice.judges("and does not call it processed", "f2.root" not in text, text)


def killing(alice: User):
    at, status = "-d crab_mc", "crab status -d crab_mc"
    sizes = {"Data_unitsPerJob": 100, "Data_totalUnits": 300, "Data_publication": False}
    toy = {"sleeps": {"2": 1800}, "fails": {"1": 8006}}
    alice.submits("mc", toy, generator=True, Debug_scheddName=ELSEWHERE, **sizes)
    alice.waits_for(f"{status} --long", job(1, "failed", 0), job(2, "running"), job(3, "finished"))
    alice.checks("resubmit while other jobs run (PrivateMC)", f"crab resubmit {at}", "request sent")
    alice.waits_for(f"{status} --long", job(1, "failed", 1), job(2, "running"))
    line = f"crab getlog --short {at} --jobids 3"
    alice.checks("getlog --short (schedd outside CERN)", line, "Retrieved job_out.3.0", clients_fault=True)
    alice.checks("kill", f"crab kill {at} --killwarning oops", "successfully sent")
    alice.waits_for_the_end("mc")
    alice.checks("status after kill", status, r"server:\sKILLED", "oops", "killed.*1/3")
    killed = job(2, "killed", runtime=r"(?!0:00:00)[\d:]+")
    alice.checks("status --long keeps a killed job's site and run time", f"{status} --long", killed)
    alice.checks("report (PrivateMC, killed)", f"crab report {at}", "EDM files: 100")


def still_running(alice: User):
    status = "crab status -d crab_slow --long"
    alice.submits("slow", {"fails": {"1": 50660}, "sleeps": {"2": 1800}}, **BY_LUMI)
    alice.waits_for(status, job(1, "(failed|toRetry)"), job(3, "finished"), job(4, "finished"))
    alice.checks("status shows a job that is about to get more memory as toRetry", status, job(1, "toRetry"))
    alice.world.publish()
    log = (WORK / f"publisher/processes/proc.c3id_{alice.world.row('slow')['tm_taskname']}.txt").read_text()
    alice.judges("the Publisher sees that a task still runs", "from DAG info: SUBMITTED" in log, log[-300:])
    alice.types("crab kill -d crab_slow")
    alice.waits_for_the_end("slow")


def dry_run(alice: User):
    at = "-d crab_dry"
    alice.configures("dry", {"secondsPerEvent": 0.2}, Data_publication=False, **BY_FILE)
    alice.checks(
        "submit --dryrun", "crab submit --dryrun dry.py", "2 jobs to process 4 files", "estimated memory"
    )
    line = f"crab preparelocal {at} --jobid 2 && cat crab_dry/local/outputs/out_2.root"
    alice.checks("preparelocal --jobid", line, r"lumis \[21,")
    alice.checks("proceed", f"crab proceed {at}", "successfully sent")
    alice.waits_for_the_end("dry")
    alice.checks("status after proceed", f"crab status {at}", "COMPLETED", "finished.*2/2")


def automatic(alice: User):
    alice.submits("auto", {"fails": {"1": 8006}}, Debug_scheddName=None, Data_publication=False)
    alice.submits("probes", {"fails": {f"0-{n}": 8006 for n in range(1, 6)}})
    alice.waits_for_the_end("auto", "probes")
    table = "COMPLETED", job(1, "rescheduled"), job("1-1", "finished"), r"They processed \d+ event"
    alice.checks("status (Automatic, with a tail job)", "crab status -d crab_auto --long", *table)
    alice.checks("report (Automatic)", "crab report -d crab_auto", "events read: 400")
    status = "crab status -d crab_probes --verboseErrors"
    alice.checks("status gives the reason when all probes fail", status, "No probe job has finished.*8006")
    line = f"{status} | grep -o 'https.*/AutomaticSplitting.*' | xargs -n1 curl -fsS --cert $X509_USER_PROXY"
    alice.checks("and both of its links lead to their errors", line, r"(?s)(PreDAG.*told to fail.*){2}")


def other_configurations(alice: User):
    (alice.area / "mask.json").write_text('{"1": [[3, 12], [35, 36]]}')
    script = "#!/bin/bash\necho $@ | cat - mask.json >table.txt\ncmsRun -j FrameworkJobReport.xml PSet.py\n"
    (alice.area / "run.sh").write_text(script)
    options = {"Data_splitting": "EventAwareLumiBased", "Data_unitsPerJob": 100, "Data_lumiMask": "mask.json"}
    options |= {
        "JobType_scriptExe": "run.sh",
        "JobType_scriptArgs": ["a=1"],
        "JobType_inputFiles": ["mask.json"],
    }
    options |= {"JobType_outputFiles": ["table.txt"], "Debug_extraJDL": ["+CMS_ALLOW_OVERFLOW=False"]}
    alice.submits("script", Site_whitelist=["T3_*"], Data_publication=False, **options)
    alice.submits("all", Data_totalUnits=-1, General_transferOutputs=False, Data_publication=False, **BY_FILE)
    alice.submits("typo", Data_inputDataset="/Toy/Typo-v1/MINIAOD", **BY_FILE)
    alice.submits("files", {"fails": {"2": 8006}}, Data_publication=False, **BY_FILE)
    alice.waits_for_the_end("script", "all", "typo", "files")
    line = "crab getoutput -d crab_script --jobids 1 && cat crab_script/results/table_1.txt"
    alice.checks("submit and getoutput (scriptExe, lumiMask, extraJDL)", line, "^1 a=1$")
    alice.checks("submit and report (totalUnits = -1, no outputs)", "crab report -d crab_all", "read: 400")
    alice.checks(
        "an unknown dataset is refused", "crab status -d crab_typo", "SUBMITREFUSED", "Typo-v1.* not in"
    )
    alice.checks("getsandbox", "crab getsandbox -d crab_files")
    alice.checks("recover (FileBased)", "crab recover -d crab_files", r"f3\.root", "submitted recovery task")
    with https_client(
        CertificateSettings(**alice.world.authority.tls_settings(alice.identity)), 30
    ) as client:
        client.base_url = CRABSERVER
        found = differences(client, alice.world.row("typo")["tm_taskname"])
    alice.judges("crabserver answers as the tests' stand-in does", not found, found)


def public_s3(alice: User):
    public = alice.world.public
    front.OTHER_TLS["s3.cern.ch"] = public.server_context(public.server("s3.cern.ch"), require_client=False)
    alice.submits("s3", **BY_FILE)
    eventually(lambda: alice.world.row("s3")["tm_task_status"] == "SUBMITTED", "the submission")
    alice.checks(
        "submit when S3's authority is not the grid's", "crab status -d crab_s3", r"server:\sSUBMITTED"
    )


def waiting(alice: User):
    """No tape is recalled here: the record of a task that waits for room is given the status of a recall."""
    status = "crab status -d crab_waits"
    for schedd in (AT_CERN, ELSEWHERE):
        alice.world.taskworker("schedds", "drain", schedd)
    alice.submits("waits", Debug_scheddName=None, **BY_FILE)
    eventually(lambda: "is waiting" in alice.world.row("waits")["tm_task_warnings"], "the wait")
    alice.checks(
        "status of a task that waits for room", status, "QUEUED on command SUBMIT", "schedd has room"
    )
    Services(load_settings()).store.update(
        alice.world.row("waits")["tm_taskname"],
        lambda record: replace(
            record, status=Status.TAPERECALL, note="40% is on disk.", recall_rules=("a" * 32,)
        ),
    )
    eventually(lambda: alice.world.row("waits")["tm_task_status"] == "TAPERECALL", "TAPERECALL")
    eventually(lambda: alice.world.row("waits")["tm_DDM_reqid"] == "a" * 32, "the rule in the row")
    alice.checks("status in TAPERECALL", status, "TAPERECALL on command SUBMIT", "40% is on disk")
    alice.checks("kill in TAPERECALL", "crab kill -d crab_waits", "successfully sent")
    alice.waits_for_the_end("waits")
    alice.checks("status after that kill", status, r"server:\sKILLED")
    for schedd in (AT_CERN, ELSEWHERE):
        alice.world.taskworker("schedds", "resume", schedd)


SIDE_BY_SIDE = (
    analysis,
    skipping,
    publication,
    other_configurations,
    killing,
    automatic,
    dry_run,
    still_running,
)
ALONE = (public_s3, waiting)
"""These change the world for all."""
