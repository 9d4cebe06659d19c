#!/bin/bash
# Frees space in the spool folders that tidy.txt lists. Runs on the schedd. Each result is replaced by a line
# that says where it is stored, so that a record from an older backup can still find it.

PATH=/usr/bin:/bin
folder=
while read -r name rest; do
    if [ "$name" = folder ]; then
        folder=
        if [ -f "$rest/RunJobs.dag" ]; then
            folder=$rest
            rm -rf -- "$folder/sandbox.tar.gz" "$folder/inputs"
        fi
    elif [ -n "$folder" ]; then
        echo "$rest" >"$folder/tidied" && mv -fT -- "$folder/tidied" "$folder/jobs/$name"
    fi
done <tidy.txt
exit 0
