"""Files that the user lists by name."""

from plugins.data.choosing import file_names
from worker.api import Artifacts, DataCatalog, DataFile, DataRequest, Dataset, Found


class UserFiles(DataCatalog):
    """Takes the names as they are. Only the jobs open them."""

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        names, warnings = file_names(data)
        # CRAB passes over these, so configurations that swap a dataset for a few files keep them.
        for_datasets = {
            "inputBlocks": data.blocks,
            "useParent": data.use_parent,
            "secondaryInputDataset": data.secondary_dataset,
        }
        warnings += [
            f"Data.{option} has no effect: it needs Data.inputDataset."
            for option, value in for_datasets.items()
            if value
        ]
        files = [DataFile(lfn=name) for name in names]
        return Found(Dataset(files=files, lumis_known=False, in_given_order=True), warnings)
