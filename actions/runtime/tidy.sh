#!/bin/bash
# Frees the spool folders in tidy.txt. Runs on the schedd. A result gives way to a line that says where
# it is stored, so that a record which was restored from before then can still find it.

PATH=/usr/bin:/bin
folder=
while read -r name rest; do
    if [ "$name" = folder ]; then
        folder=
        if [ -f "$rest/RunJobs.dag" ]; then
            folder=$rest
            rm -f -- "$folder/sandbox.tar.gz"
        fi
    elif [ -n "$folder" ]; then
        echo "$rest" >"$folder/tidied" && mv -fT -- "$folder/tidied" "$folder/jobs/$name"
    fi
done <tidy.txt
exit 0
