#!/bin/sh
# DAGMan's POST script: post $JOB $RETRY $MAX_RETRIES $RETURN $JOBID
# The judge calls every job done that exits with 0. So this appends the line that postjob.py would, by the same
# rules, and spares the schedd the start of a Python. All else is left to postjob.py, also a full journal.

JOURNAL_BYTES=16384

append_success() {
    id=${2#Job} retry=$3 condor_id=$6 newest=0
    [ ! -e journal.newest ] || read -r newest <journal.newest || return
    journal=journal.$newest.jsonl
    found=$(stat -L -c '%s %Z' "$journal" "jobs/result.$id.$retry.zip" "jobs/report.$id.$retry.json") || return
    set -- $found
    [ "$1" -lt $JOURNAL_BYTES ] || return
    attempt="{\"exit_code\": 0, \"retry\": $retry, \"condor_id\": \"$condor_id\", \"ended\": $6}"
    line="{\"id\": \"$id\", \"verdict\": \"done\", \"result_bytes\": $3, \"report_bytes\": $5, \"attempt\": $attempt}"
    { printf '\n%s\n' "$line" >&9 && read -r _ end </proc/self/fdinfo/9; } 9>>"$journal" || return
    [ $((end - ${#line} - 2)) -lt $JOURNAL_BYTES ]
}

if [ "$1 $5" = "post 0" ] && append_success "$@" 2>/dev/null; then
    exit 0
fi
exec ./post.py "$@"
