#!/bin/bash
# The start of the executable of `taskworker doctor`'s trial job. bootstrap.sh follows, and ends by calling
# in_place_of_dagman. Each finding is one line: "trial", a name, an exit status and what the command said.

attempt() {
    local name=$1 said status=0
    shift
    said=$("$@" 2>&1) || status=$?
    echo "trial $name $status ${said//$'\n'/ }"
}

missing_programs() {
    local program
    for program in $CRAB_TRIAL_PROGRAMS; do
        command -v "$program" >/dev/null || echo "$program"
    done
}
# At the end, because the schedd's own set-up may change PATH, and also if bootstrap.sh breaks off.
trap 'attempt missing missing_programs; attempt path echo "$PATH"' EXIT

# Judges a failed attempt, since the POST script loads less of Python for a success.
post_script() {
    local JOB=Job1 RETRY=0 MAX_RETRIES=0 RETURN=1 JOBID=$CONDOR_ID
    eval "./$(sed -n 's/.* POST ALL_NODES //p' RunJobs.dag)"
    [ -s journal.0.jsonl ]
}

queue_tools() {
    condor_q "$CONDOR_ID" -af ClusterId >/dev/null && condor_qedit "$CONDOR_ID" JobExitCode 0 >/dev/null
}

in_place_of_dagman() {
    attempt python python3 -V
    attempt post post_script
    attempt tools queue_tools
    export CRAB_TRIAL_CLUSTER=${CONDOR_ID%.*}
    attempt node condor_submit -terse node.submit
    attempt tidy condor_submit -terse tidy.submit
}

