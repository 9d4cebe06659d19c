"""DIRAC-style job descriptions as a task format."""

from worker.api import Refuse, TaskFile, TaskFormat, TaskRequest


class JdlFormat(TaskFormat):
    def recognises(self, file: TaskFile) -> bool:
        return file.path.name.lower().endswith((".jdl", ".jdl.txt"))

    def read(self, file: TaskFile) -> TaskRequest:
        # Imported late: every format is loaded to recognise a file, and only a JDL file needs the parser.
        from plugins.formats.jdl.task import read_task

        try:
            return read_task(file, self.services)
        except Refuse as error:
            raise Refuse(f"{file.path.name}: {error}", error.code) from None
