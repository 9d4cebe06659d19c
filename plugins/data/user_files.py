"""Files that the user lists by name."""

from plugins.data.choosing import user_file_names, without_dataset
from worker.api import Artifacts, DataCatalog, DataFile, DataRequest, Dataset, Found


class UserFiles(DataCatalog):
    """Passes the names in Data.userInputFiles to the jobs. It does not check that the files exist."""

    def discover(self, data: DataRequest, artifacts: Artifacts) -> Found:
        names, warnings = user_file_names(data)
        warnings += without_dataset(data, self.settings)
        files = [DataFile(lfn=name) for name in names]
        return Found(Dataset(files=files, lumis_known=False, in_given_order=True), warnings)
