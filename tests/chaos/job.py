#!/usr/bin/env python3
"""What every job runs. Its output says which run made it, and then names each input that it has read."""

import json
import sys
import time

LUMIS_PER_FILE = 3


def lumis_in(file):
    first = int(file.rpartition("/f")[2].removesuffix(".root")) * LUMIS_PER_FILE + 1
    return range(first, first + LUMIS_PER_FILE)


def inputs_of(job, files):
    if job["first_event"] is not None:
        return [f"event {number}" for number in range(job["first_event"], job["last_event"] + 1)]
    if not job["lumis"]:
        return files
    given = {lumi for first, last in job["lumis"]["1"] for lumi in range(first, last + 1)}
    return [f"{file} {lumi}" for file in files for lumi in lumis_in(file) if lumi in given]


def main(label, skips, fails, seconds):
    with open("job.json") as file:
        job = json.load(file)
    is_first_try = job["round"] == 0 and not job["task"].endswith("_recover")
    if fails == "True" and is_first_try and job["id"] == "1":
        sys.exit(7)
    is_skipping = skips == "always" or (skips == "once" and is_first_try)
    skipped = [name for name in job["files"] if is_skipping and name.endswith(("/f1.root", "/f12.root"))]
    read = inputs_of(job, [name for name in job["files"] if name not in skipped])
    with open("out.txt", "w") as file:
        print(label, job["task"], job["id"], job["round"], file=file)
        file.writelines(f"{line}\n" for line in read)
    if skipped:
        with open("progress.json", "w") as file:
            json.dump({"skipped": skipped}, file)
    time.sleep(float(seconds))


if __name__ == "__main__":
    main(*(argument.partition("=")[2] for argument in sys.argv[2:]))
