"""`outputs --fileset` and `--lists` name files that can be opened, and only of data that is whole."""

import json
from pathlib import Path

import pytest

FILES = [f"/store/d/{name}.root" for name in "abc"]
BY_FILES = {"splitting": "FileBased", "totalUnits": -1, "userInputFiles": FILES}


def wrote(job, text, *kinds):
    return {"files": {f"outputs/{kind.replace('.', f'_{job}.')}": text for kind in ("skim.root", *kinds)}}


def test_a_list_is_written_only_of_whole_data_unless_the_user_asks_for_less(desk):
    name = desk.submit("dy", JobType={"pluginName": "Analysis"}, Data=BY_FILES)
    desk.play(name, wrote(1, "a", "log.txt"), 3, 3)
    options = ("outputs", name, "--fileset", "f.json", "--lists", "lists")
    assert f"Missing: 2 file(s) ({FILES[1]}" in desk(*options, status=1).err
    assert not [*desk.folder.glob("f.json"), *desk.folder.glob("lists")]

    assert "Warning: dy: The data is not whole" in desk(*options, "--partial", "--tree", "t").err
    assert json.loads(Path("f.json").read_text()) == {
        "dy": {
            "files": {f"{desk.folder}/results/dy/skim_1.root": "t"},
            "metadata": {"task": name, "complete": False, "excluded_files": 0},
        }
    }

    desk.play(desk.client.recover(name, exclude_files="c.root"), wrote(1, "b"))
    assert f"dy is without its excluded input: {FILES[2]}" in desk(*options).err
    listed = Path("lists/dy.txt").read_text().splitlines()
    assert [Path(path).read_text() for path in listed] == ["a", "b"]
    assert json.loads(Path("f.json").read_text())["dy"] == {
        "files": dict.fromkeys(listed, "Events"),
        "metadata": {"task": name, "complete": True, "excluded_files": 1},
    }


def test_the_user_chooses_among_kinds_of_output(desk):
    name = desk.play(desk.submit("dy"), wrote(1, "a", "hist.root"))
    assert "hist.root, skim.root. Choose" in desk("outputs", name, "--lists", "l", status=2).err
    assert "need --fileset or --lists" in desk("outputs", name, "--only", "hist.root", status=2).err
    found = desk("outputs", name, "--lists", "l", "--only", "hist.root", "--out", "o", "--json").json
    assert found["files"] == {"dy": [f"{desk.folder}/o/dy/hist_1.root"]}


@pytest.mark.parametrize("server", ["root://cms-xrd-global.cern.ch/", "root://eos.example"])
def test_files_at_a_storage_site_get_an_address(desk, server):
    lfn = "/store/user/alice/t/0000/skim_1.root"
    stored = {"kind": "other", "lfn": lfn, "size": 1, "adler32": "0" * 8, "site": "T2_XX_A"}
    name = desk.play(desk.submit("dy"), {"files": {}, "outputs": [stored]})
    desk("outputs", name, "--lists", "l", *["--redirector", server] * ("eos" in server))
    assert Path("l/dy.txt").read_text() == f"{server.rstrip('/')}/{lfn}\n"


def test_a_campaign_has_a_dataset_for_each_sample(desk):
    campaign = desk.client.submit(desk.file("skim", Samples={"dy": {}, "tt": {}}))
    tasks = desk.client.samples_of(campaign)
    desk.play(tasks["dy"], wrote(1, "dy"))
    assert "written: tt is not whole" in desk("outputs", "skim", "--fileset", "f.json", status=1).err
    assert [*desk("outputs", "skim", "--fileset", "f.json", "--partial", "--json").json["files"]] == ["dy"]
    desk.play(tasks["tt"], wrote(1, "tt"))
    desk("outputs", "skim", "--fileset", "f.json")
    fileset = json.loads(Path("f.json").read_text())
    assert {name: [Path(path).read_text() for path in one["files"]] for name, one in fileset.items()} == {
        "dy": ["dy"],
        "tt": ["tt"],
    }
