"""A crabserver task record in a file, as a task format."""

from worker.contracts.formats import TaskFile, TaskFormat
from worker.errors import Refuse
from worker.model.request import TaskRequest


class RecordFormat(TaskFormat):
    def recognises(self, file: TaskFile) -> bool:
        return file.text.lstrip().startswith("{") and '"tm_taskname"' in file.text.lower()

    def read(self, file: TaskFile) -> TaskRequest:
        raise Refuse("Task records are not read yet.")
