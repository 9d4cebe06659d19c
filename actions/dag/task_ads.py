"""The ads that describe a task, on its DAGs and on their nodes. One without a value is left out."""

import json

from worker.condor.writer import Commands, Value
from worker.contracts.actions import Context
from worker.model.jobs import Nodes


def as_attributes(ads: dict[str, Value | None]) -> Commands:
    return {f"MY.{name}": value for name, value in ads.items()}


def identity(context: Context) -> Commands:
    request, user, payload = context.request, context.request.user, context.request.payload
    return as_attributes(
        {
            "CRAB_ReqName": request.name,
            "CRAB_Workflow": request.name,
            "CRAB_Attempt": context.round.number,
            "CRAB_UserHN": user.name,
            "CRAB_UserDN": user.dn,
            "CRAB_UserVO": user.vo,
            "CRAB_UserRole": user.role,
            "CRAB_UserGroup": user.group,
            "CRAB_TaskWorker": context.settings.name,
            "CRAB_TaskEndTime": int(context.record.expires),
            "CRAB_JobSW": payload.release,
            "CRAB_JobArch": payload.scram_arch,
            "CRAB_AsyncDest": request.output.destination,
            "CRAB_PrimaryDataset": request.output.primary_dataset,
            "CRAB_SplitAlgo": None if request.jobs else request.data.splitting,
            "DESIRED_CMSDataset": request.data.dataset,
            "CMS_SubmissionTool": "CRAB",
            "CMS_JobType": "Analysis",
            "CMS_Type": "Analysis",
            "CMS_WMTool": "User",
            "CMS_TaskType": "cmsRun" if payload.release and not payload.script else "script",
        }
    )


def for_operators(context: Context, nodes: Nodes, lumi_mask_file: str | None) -> Commands:
    """What operators expect on the DAG job, beyond the identity. Limits are the round's highest."""
    request, settings = context.request, context.settings
    data, output, payload = request.data, request.output, request.payload
    asks = {node.asked for node in nodes.values()}
    minutes = max(asked.runtime_min for asked in asks)
    host, _, instance = (settings.crabserver.url or "").partition("://")[2].partition("/crabserver/")
    algorithm = {"units_per_job": data.units_per_job, "total_units": data.total_units}
    return as_attributes(
        {
            "CMSGroups": ",".join(context.record.groups) or None,
            "CRAB_TaskSubmitTime": int(context.record.created),
            "CRAB_TaskLifetimeDays": settings.limits.lifetime_days,
            "CRAB_RestHost": host or None,
            "CRAB_DbInstance": instance.strip("/") or None,
            "CRAB_ISB": request.remote_sandbox or request.sandbox,
            "CRAB_DBSURL": data.dbs_url,
            "CRAB_AlgoArgs": None if request.jobs else json.dumps(algorithm),
            "CRAB_LumiMask": lumi_mask_file,
            "CRAB_JobCount": context.round.size,
            "CRAB_AdditionalOutputFiles": payload.output_files or None,
            "CRAB_EDMOutputFiles": payload.edm_output_files or None,
            "CRAB_TFileOutputFiles": payload.tfile_output_files or None,
            "CRAB_TransferOutputs": int(output.transfer_outputs),
            "CRAB_SaveLogsFlag": int(output.save_logs),
            "CRAB_Publish": int(output.publish),
            "CRAB_RetryOnASOFailures": 1,
            "CRAB_PublishName": output.publish_name,
            "CRAB_PublishDBSURL": output.publish_dbs_url,
            "CRAB_SiteWhitelist": request.sites.whitelist or None,
            "CRAB_SiteBlacklist": request.sites.blacklist or None,
            "CRAB_RequestedCores": max(asked.cores for asked in asks),
            "CRAB_RequestedMemory": max(asked.memory_mb for asked in asks),
            "MaxWallTimeMins": minutes,
            "MaxWallTimeMinsRun": minutes,
            "MaxWallTimeMinsProbe": minutes if context.round.stage == "probe" else None,
            "MaxWallTimeMinsTail": minutes if context.round.stage == "tail" else None,
            "CRAB_NumAutomJobRetries": settings.jobs.retries,
            "CRAB_FailedNodeLimit": failed_node_limit(context),
            "CRAB_MaxIdle": settings.jobs.max_idle,
            "CRAB_MaxPost": settings.jobs.max_post,
            "CRAB_DashboardTaskType": request.activity or "analysis",
        }
    )


def failed_node_limit(context: Context) -> int | None:
    own = context.request.fail_limit
    return own if own is not None else context.settings.jobs.failed_node_limit
