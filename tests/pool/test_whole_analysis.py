"""The example many_samples: its histograms equal those from reading the files directly."""

import json
import math
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest
import uproot

from tests.support.gate import Gate
from tests.support.pool import NO_FORKS, RealPool
from tests.support.service import EXAMPLES, Service, clean_environment, run_cli
from worker.settings import Settings
from worker.stack.node import ShownPaths, node_for


@pytest.fixture
def example(tmp_path):
    leftovers = shutil.ignore_patterns("data", "results")
    return shutil.copytree(EXAMPLES / "many_samples", tmp_path / "example", ignore=leftovers)


def read_event_by_event(paths):
    """Return the weights in each bin of the mass, and the sum of all weights."""
    bins, total = Counter(), 0
    for path in paths:
        with uproot.open(path) as file:
            events = file["Events"].arrays().tolist()
        for event in events:
            total += (weight := event.get("genWeight", 1))
            muons = zip(*(event[f"Muon_{x}"] for x in ("pt", "eta", "phi", "charge", "tightId")), strict=True)
            good = [
                (pt, eta, phi, q) for pt, eta, phi, q, tight in muons if tight and pt > 20 and abs(eta) < 2.4
            ]
            if len(good) == 2 and good[0][3] != good[1][3]:
                (pt1, eta1, phi1, _), (pt2, eta2, phi2, _) = good
                mass = math.sqrt(2 * pt1 * pt2 * (math.cosh(eta1 - eta2) - math.cos(phi1 - phi2)))
                bins[(mass - 60) // 2] += weight
    return [bins[index] for index in range(50)], total


def check_histograms(example, bad=()):
    for sample in (example / "data").iterdir():
        [path] = (example / "results/histograms" / sample.name).glob("histograms_*.root")
        bins, total = read_event_by_event(file for file in sample.iterdir() if file not in bad)
        with uproot.open(path) as made:
            assert (list(made["mass"].values()), *made["sum_of_weights"].values()) == (bins, total)
        assert sum(bins) > 100


def test_two_samples_get_through_a_failed_job_bad_files_and_a_killed_worker(example, tmp_path):
    subprocess.run([sys.executable, example / "write_data.py", "dy", "ttbar"], check=True)
    # One is all the input of its job, and the other shares its job with a good file.
    bad = [example / "data/dy/nano_3.root", example / "data/ttbar/nano_1.root"]
    for path in bad:
        path.write_bytes(path.read_bytes()[:5000])

    with ExitStack() as stack:
        pool = RealPool(tmp_path / "pool", NO_FORKS, node=node_for(ShownPaths((example,)), Settings()))
        stack.callback(pool.stop)
        service = Service(tmp_path / "service", pool, {"jobs": {"retries": 0}})
        stack.callback(service.stop)
        worker, gate = service.start_worker(), Gate(pool)

        def cli(*words, check=0):
            return run_cli(*words, env=service.env, cwd=example, check=check).stdout

        skim = tomllib.loads((example / "skim.toml").read_text())
        skim["Samples"] = {name: skim["Samples"][name] for name in ("dy", "ttbar")}
        skim["JobType"] |= {"scriptExe": "flaky.sh", "inputFiles": ["skim.py"]}
        (example / "skim.json").write_text(json.dumps(skim))
        (example / "flaky.sh").write_text(
            "#!/bin/bash\nif grep -q dy/nano_1 job.json; then\n"
            f'[ "$CRAB_Retry" != 0 ] || exit 3\n{gate.wait}fi\nexec python skim.py\n'
        )
        cli("submit", "skim.json", "histograms.toml")
        cli("status", "histograms", "--wait", check=1)

        cli("resubmit", "skim_dy", "--jobids", 1)
        cli("recover", "skim_ttbar", "--excludefiles", bad[1])
        gate.reached()
        service.kill_worker(worker)
        gate.open()
        service.start_worker()
        cli("status", "skim_dy", "--wait", check=1)
        cli("outputs", "skim", "--lists", "lists", check=1)
        cli("recover", "skim", "--excludefiles", "dy/nano_3.root")
        cli("status", "histograms", "--wait")

        cli("getoutput", "histograms", "--out", "results/histograms")
        report = json.loads(cli("report", "skim", "--json"))["samples"]
        cli("outputs", "skim", "--fileset", "fileset.json")

    check_histograms(example, bad)
    assert [(one["missing_files"], *one["excluded_files"]) for one in report.values()] == [
        ([], str(path)) for path in bad
    ]
    for name, dataset in json.loads((example / "fileset.json").read_text()).items():
        [merged] = dataset["files"]
        numbers = uproot.concatenate(dataset["files"], "event").event.tolist()
        assert len(numbers) == len({*numbers}) > 2000 and Path(merged).parent.name == name


@pytest.mark.long
def test_one_command_makes_the_plot_of_twelve_samples(example, tmp_path):
    path = f"{Path(sys.executable).parent}:{clean_environment()['PATH']}"
    env = clean_environment(TASKWORKER_HOME=tmp_path / "home", PATH=path)
    said = subprocess.run([example / "run.sh"], env=env, capture_output=True, text=True)
    assert said.returncode == 0 and "The plot of 12 samples" in said.stdout, said.stdout + said.stderr
    check_histograms(example)
    observed, expected = (int(word) for word in said.stdout.splitlines()[-2].split() if word.isdecimal())
    assert observed == pytest.approx(expected, rel=0.05)
    assert len(ElementTree.parse(example / "results/mass.svg").findall("{*}path")) == 8
