# The Z peak in certified dimuon events, with uproot. In this folder:
#   pip install uproot
#   taskworker run crabConfig.py
#   python plot.py results/nanoaod

import os
import subprocess
import sys

from CRABClient.UserUtilities import config

here = os.path.dirname(__file__)
if not os.path.exists(os.path.join(here, "catalog.json")):
    subprocess.check_call([sys.executable, os.path.join(here, "write_data.py")])

config = config()

config.General.requestName = "nanoaod"
config.General.transferOutputs = True

config.JobType.pluginName = "Analysis"
config.JobType.scriptExe = "analyse.py"
config.JobType.scriptArgs = ["min_pt=20"]
config.JobType.outputFiles = ["histograms.root"]
config.JobType.maxMemoryMB = 1000

# On the grid: config.Data.inputDataset = "/Muon0/Run2024C-PromptReco-v1/NANOAOD"
config.Data.catalog = "catalog.json"
config.Data.lumiMask = "certified.json"
config.Data.splitting = "LumiBased"
config.Data.unitsPerJob = 15
config.Data.publication = False

config.Site.whitelist = ["T2_CH_CERN", "T2_DE_*"]
