#!/bin/bash
# The executable of the DAG job. Runs on the schedd, in the spool folder, at every start and restart.
# Arguments are DAGMan's limits.

if [ -n "$CRAB_CONDOR_SETUP" ]; then
    . "$CRAB_CONDOR_SETUP"
fi
set -eu

# A round that has ended must not start again: its failed jobs may already be running in a later round.
if [ -e RunJobs.dag.rescue001 ] || grep -qsix 'CRAB_RoundEnded = true' "${_CONDOR_JOB_AD:-/dev/null}"; then
    echo "This round has ended and does not run again. Resubmit the task's failed jobs instead." >&2
    exit 1
fi

# A submit event is lost on a full disk, or if the schedd dies just as it has queued the job. DAGMan would not
# know that job, and would submit it a second time.
clusters_with_event() {
    grep -aso "^$1 ([0-9]*" RunJobs.dag.nodes.log | sed 's/.*(0*//'
}
clusters_submitted() {
    condor_q -constraint "DAGManJobId == ${CONDOR_ID%.*}" -af ClusterId 2>/dev/null | grep -x '[0-9]*' || true
    sed -n 's/.*assigned HTCondor ID (\([1-9][0-9]*\)\..*/\1/p' RunJobs.dag.dagman.out
    clusters_with_event 001
}
if [ -e RunJobs.dag.dagman.out ] &&
    [ -n "$(comm -23 <(clusters_submitted | sort -u) <(clusters_with_event 000 | sort -u))" ]; then
    echo "The DAG's event log has lost the submission of a job, so this round ends." >&2
    exit 1
fi

if [ ! -e jobs ]; then
    tar --extract --gzip --no-same-owner --exclude bootstrap.sh --file bundle.tar.gz
    touch node_state journal.0.jsonl
    mkdir jobs
fi

# A job that its user has killed gets a PRE script that fails. The files in killed/ stay even if the ad changes.
mkdir -p killed
sed -n 's/^CRAB_KilledJobs = "\([0-9 -]*\)"$/\1/p' "${_CONDOR_JOB_AD:-/dev/null}" | {
    read -ra ids || true
    for id in ${ids[@]+"${ids[@]}"}; do : >"killed/$id"; done
}
declare -A pack_of
if [ -e packs.txt ] && [ -n "$(ls killed)" ]; then
    while read -ra ids; do
        for id in "${ids[@]}"; do pack_of[$id]=${ids[0]}; done
    done <packs.txt
fi
for id in $(ls killed); do
    pack=${pack_of[$id]-}
    echo "SCRIPT PRE Job${pack:-$id} post.py killed${pack:+-pack} ${pack:-$id}"
done | sort -u >killed.dag

export CRAB_PROXY=
if [ -e .crab_proxy ]; then
    CRAB_PROXY=$PWD/.crab_proxy
fi

# The schedd refuses a job that asks for a token which it does not have. So ask only if it has this one.
if [ -n "${CRAB_OAUTH_SERVICE:-}" ] &&
    ! condor_store_cred query-oauth -s "$CRAB_OAUTH_SERVICE" 2>&1 | grep -q 'is valid'; then
    echo "This schedd has no token of $CRAB_OAUTH_SERVICE, so the jobs get none."
    CRAB_OAUTH_SERVICE=
fi

# If the schedd has missed the exit of DAGMan, it starts it again. Without -DoRecov all nodes would run again.
recovery=
if [ -s RunJobs.dag.nodes.log ]; then
    recovery=-DoRecov
fi

export _CONDOR_DAGMAN_LOG=RunJobs.dag.dagman.out _CONDOR_MAX_DAGMAN_LOG=0 _CONDOR_DAGMAN_USE_STRICT=0
export _CONDOR_DAGMAN_VERBOSITY=3 # this script and the POST script read its log
export _CONDOR_DAGMAN_ABORT_DUPLICATES=true _CONDOR_DAGMAN_MAX_RESCUE_NUM=1
export _CONDOR_DAGMAN_RETRY_NODE_FIRST=true # or a retry would wait until all other jobs have been submitted
# By default DAGMan acts every 5 s, and submits at most 100 jobs each time. An admin's own choice stays.
case $(condor_config_val -verbose DAGMAN_USER_LOG_SCAN_INTERVAL 2>/dev/null) in
*'<Default>'*) export _CONDOR_DAGMAN_USER_LOG_SCAN_INTERVAL=1 ;;
esac
exec condor_dagman -f -l . -Dag RunJobs.dag -Lockfile RunJobs.dag.lock -AutoRescue 0 $recovery "$@" \
    -Suppress_notification -Dagman "$(command -v condor_dagman)" -CsdVersion "$(condor_version | head -n 1)"
