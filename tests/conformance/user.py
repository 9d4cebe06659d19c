"""Alice, who types `crab` commands, and the verdicts on what she sees."""

import os
import re
import shutil
import subprocess
import time

from tests.conformance import dbs, front
from tests.conformance.upstream import VENV
from tests.conformance.world import AT_CERN, CVMFS, DATASET, STORAGE_SITE, WORK, World
from tests.support.waiting import eventually

_PSET = """import FWCore.ParameterSet.Config as cms
process = cms.Process("TOY")
process.source = cms.Source({source})
process.out = cms.OutputModule("PoolOutputModule", fileName=cms.untracked.string("out.root"))
process.TFileService = cms.Service("TFileService", fileName=cms.string("histos.root"))
process.toy = cms.PSet({toy})
"""


class User:
    """She has a certificate and is in the VO. The client itself delegates her proxy to MyProxy."""

    def __init__(self, world: World):
        self.world, self.verdicts = world, []
        self.identity, home = world.authority.client("alice"), WORK / "home"
        world.grid.voms.enrol(self.identity, "/cms")
        self.area = home / front.RELEASE / "src"
        for folder in (self.area, self.area.parent / "lib", home / ".voms"):
            folder.mkdir(parents=True)
        (self.area.parent / "lib/libUser.so").write_text("the user's own code")
        shutil.copy(world.grid.voms.folder / "vomses", home / ".voms/vomses")
        (home / ".wgetrc").write_text(f"ca_certificate = {world.system_ca}\n")
        self._env = os.environ | {
            "PATH": f"{world.checkouts}/CRABClient/bin:{VENV}/bin:{CVMFS}:/usr/bin",
            "PYTHONPATH": f"{world.python_path('CRABClient', 'CRABServer', 'WMCore')}:{CVMFS}",
            "SCRAM_ARCH": front.ARCH,
            "CMSSW_VERSION": front.RELEASE,
            "CMSSW_BASE": str(self.area.parent),
            "TOY_STORAGE": str(WORK / "storage"),
            "TOY_BLOCKS": str(dbs.BLOCKS),
            "CURL_CA_BUNDLE": world.system_ca,
            "X509_USER_CERT": str(self.identity.certificate),
            "X509_USER_KEY": str(self.identity.key),
            "X509_USER_PROXY": str(home / "proxy"),
            "X509_CERT_DIR": str(world.authority.ca_folder),
            "X509_VOMS_DIR": str(world.grid.voms.folder / "vomsdir"),
            "VOMS_USERCONF": str(home / ".voms/vomses"),
        }

    def types(self, line: str) -> str:
        """Return what she sees, and then the exit status."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(
            ["bash", "-c", line], cwd=self.area, env=self._env, text=True, timeout=600, **streams
        )
        text = re.sub(r"\x1b\[[0-9;]*m", "", done.stdout) + f"[exit {done.returncode}]"
        with open(WORK / "transcript.log", "a") as log:
            log.write(f"\n{time.strftime('%T')} $ {line}\n{text}\n")
        return text

    def judges(self, title: str, good: object, why: object = "", *, clients_fault: bool = False) -> None:
        verdict = "PASS" if good else "KNOWN" if clients_fault else "FAIL"
        self.verdicts.append(verdict)
        print(f"{verdict:5}  {title}{'' if good else f'  <- {why}'}\n", end="")

    def checks(self, title: str, line: str, *patterns: str, clients_fault: bool = False) -> str:
        """Passes if the line exits with 0, and its output has every pattern."""
        text = self.types(line)
        missing = _missing(text, (*patterns, r"\[exit 0\]"))
        self.judges(title, not missing, f"no {missing}", clients_fault=clients_fault)
        return text

    def waits_for(self, line: str, *patterns: str) -> None:
        def seen():
            time.sleep(2)
            return not _missing(self.types(line), patterns)

        eventually(seen, f"{patterns} from {line}", 600)

    def waits_for_the_end(self, *names: str) -> None:
        """Until crabserver's row shows that the last command has run its course."""

        def over(row):
            done = row["tm_task_status"] == "SUBMITTED" and row["tm_dagman_status"] in ("COMPLETED", "FAILED")
            return done or re.search("KILLED|FAILED|REFUSED", row["tm_task_status"])

        eventually(lambda: all(over(self.world.row(name)) for name in names), f"{names} to end", 600)

    def configures(self, name: str, toy: dict | None = None, *, generator: bool = False, **options) -> None:
        """Write <name>_cfg.py for cmsRun and <name>.py for crab. Data_splitting stands for Data.splitting."""
        source = '"EmptySource"' if generator else '"PoolSource", fileNames=cms.untracked.vstring()'
        behaviour = ", ".join(f"{key}=cms.Value({value!r})" for key, value in (toy or {}).items())
        (self.area / f"{name}_cfg.py").write_text(_PSET.format(source=source, toy=behaviour))
        options = {
            "General_requestName": name,
            "JobType_pluginName": "PrivateMC" if generator else "Analysis",
            "JobType_psetName": f"{name}_cfg.py",
            "Site_storageSite": STORAGE_SITE,
            "Debug_scheddName": AT_CERN,
            **({"Data_splitting": "EventBased"} if generator else {"Data_inputDataset": DATASET}),
            **options,
        }
        lines = ["from CRABClient.UserUtilities import config", "config = config()"]
        lines += [f"config.{key.replace('_', '.')} = {v!r}" for key, v in options.items() if v is not None]
        (self.area / f"{name}.py").write_text("\n".join([*lines, ""]))

    def submits(self, name: str, toy: dict | None = None, **options) -> None:
        self.configures(name, toy, **options)
        assert "Success" in self.types(f"crab submit {name}.py"), f"crab submit {name}.py"


def _missing(text: str, patterns) -> list[str]:
    return [pattern for pattern in patterns if not re.search(pattern, text, re.MULTILINE)]
