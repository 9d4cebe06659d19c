#!/bin/sh
# Daemons and jobs of the private pool share one user. This leaves a job its own folder, and hides the
# pool's keys, the spool folders and the other jobs. The pool fills in what else the job sees.
bwrap --unshare-user --die-with-parent @NODE@ --dev /dev \
    --tmpfs /pool --bind "$_CONDOR_SCRATCH_DIR" "$_CONDOR_SCRATCH_DIR" -- "$@" &

# bubblewrap would die of HTCondor's request to stop, and leave the job no time to write its log.
# So the signal goes to the job, and to bubblewrap only if the job has not started yet.
sandbox=$!
trap 'job=$(cat /proc/$sandbox/task/$sandbox/children); kill -TERM ${job:-$sandbox}; wait $sandbox; exit $?' TERM
wait $sandbox
