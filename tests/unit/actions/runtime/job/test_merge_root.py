"""A merged ROOT file holds all that its inputs hold, or there is none."""

import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot

from actions.runtime.job import merge_root
from actions.runtime.job.merge_root import Unfaithful, merge

PT = [[[1.5, 2.5], []], [[3.5]], []]


@pytest.fixture(autouse=True)
def without_hadd(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def write(name, pt=PT[0], *, bins=4, more=(), tag="untagged", **objects):
    types = {"event": "uint64", "Muon_pt": "var * float32", "Muon_eta": "var * float32"}
    with uproot.recreate(name) as file:
        tree = file.mktree("Events", types | dict(more), counter_name=lambda _: "nMuon")
        if pt:
            muons = ak.values_astype(ak.Array(pt), "float32")
            flat = {branch: np.arange(len(pt)) for branch in ("event", *dict(more))}
            tree.extend({**flat, "Muon_pt": muons, "Muon_eta": -muons})
        values = [value for event in pt for value in event]
        file["plots/pt"] = np.histogram(values, bins, (0, 4))
        file["plots/map"] = np.histogram2d(values, values, 2, [(0, 4)] * 2)
        file["tag"] = tag
        for path, value in objects.items():
            file[path] = value
    return name


def test_trees_histograms_and_constants_are_all_in_the_merged_file():
    only_here = {"late": np.histogram([1], 1, (0, 2))}
    merge("out.root", [write("a.root", PT[2]), write("b.root"), write("c.root", PT[1], **only_here)])
    with uproot.open("out.root") as file:
        events = file["Events"].arrays()
        assert sorted(events.fields) == ["Muon_eta", "Muon_pt", "event", "nMuon"]
        assert (events.Muon_pt.tolist(), events.event.tolist()) == (PT[0] + PT[1], [0, 1, 0])
        assert (-events.Muon_eta).tolist() == PT[0] + PT[1]
        assert file["plots/pt"].values().tolist() == file["plots/pt"].variances().tolist() == [0, 1, 1, 1]
        assert file["plots/map"].values().tolist() == [[1, 0], [0, 2]]
        assert (file["late"].values().tolist(), file["tag"]) == ([1], "untagged")


def test_rntuples_are_merged():
    for name, pt in zip("ab", PT, strict=False):
        with uproot.recreate(name) as file:
            file.mkrntuple("Events", {"pt": ak.Array(pt)})
    merge("out.root", ["a", "b"])
    assert uproot.open("out.root")["Events"]["pt"].array().tolist() == PT[0] + PT[1]


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ({}, {"more": {"HLT_Mu": "bool"}}, "Events in b.root differs in branch HLT_Mu"),
        ({"more": {"HLT_Mu": "bool"}}, {}, "Events in b.root differs in branch HLT_Mu"),
        ({"more": {"w": "float32"}}, {"more": {"w": "float64"}}, "differs in branch w"),
        ({}, {"bins": 2}, "plots/pt in b.root differs in the bins of its x axis"),
        ({}, {"tag": "other"}, "tag in b.root differs in its content"),
        ({"x": "text"}, {"x": np.histogram([1])}, "x in b.root is a TH1D and no TObjString"),
        ({"more": {"EventAuxiliary": "int32"}}, {}, "a.root is an EDM file"),
    ],
)
def test_what_hadd_would_drop_or_change_in_silence_is_refused(first, second, why):
    with pytest.raises(Unfaithful, match=why):
        merge("out.root", [write("a.root", **first), write("b.root", **second)])
    assert not Path("out.root").exists()


def test_an_object_that_cannot_be_added_up_and_a_file_that_is_not_roots_are_refused():
    Path(write("a.root")).write_bytes(Path("a.root").read_bytes().replace(b"TObjString", b"MyOwnClass"))
    with pytest.raises(Unfaithful, match=r"tag in a\.root is a MyOwnClass"):
        merge("out.root", ["a.root", write("b.root")])
    Path("a.root").write_text("1 2 3\n")
    with pytest.raises(Unfaithful, match=r"a\.root is not a ROOT file"):
        merge("out.root", ["a.root"])


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("", "in the file that hadd made, Events has 2 entries in place of 3"),
        ("print('Error in <TH1Merger::Merge>: no.')", "hadd says: Error in <TH1Merger::Merge>: no"),
    ],
)
def test_hadd_is_preferred_and_is_not_taken_at_its_word(script, why):
    Path("hadd").write_text(f"#!{sys.executable} -S\nimport os, sys\nos.link(*sys.argv[3:1:-1])\n{script}")
    Path("hadd").chmod(0o755)
    with pytest.raises(Unfaithful, match=why):
        merge("out.root", [write("a.root"), write("b.root", PT[1])])


def test_a_node_with_neither_says_so(monkeypatch):
    monkeypatch.setattr(merge_root.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(Unfaithful, match="the node has no ROOT, and the job's Python has no uproot"):
        merge("out.root", [write("a.root"), write("b.root")])
