"""Files that the user lists by name."""

from plugins.data.choosing import file_names, refuse_options
from worker.contracts.data import DataCatalog, Found
from worker.model.dataset import DataFile, Dataset
from worker.model.request import DataRequest
from worker.store.artifacts import Artifacts


class UserFiles(DataCatalog):
    """Takes the names as they are. Only the jobs open them."""

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        refuse_options(
            "userInputFiles alone; it needs Data.inputDataset",
            inputBlocks=data.blocks,
            useParent=data.use_parent,
            secondaryInputDataset=data.secondary_dataset,
        )
        names, warnings = file_names(data)
        files = [DataFile(lfn=name) for name in names]
        return Found(Dataset(files=files, lumis_known=False, in_given_order=True), warnings)
