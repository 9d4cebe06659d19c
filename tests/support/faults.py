"""Asks tests/support/faulty_worker.py for a fault, and tells whether it has struck."""

FAULTY = "tests.support.faulty_worker"


def submit_with(service, fault, script="true", **job_type):
    return service.submit(service.task(script, General={"requestName": fault}, JobType=job_type))


def struck(service, name):
    mark = service.settings.home_path / "faults" / name
    return list(map(int, mark.read_text().split())) if mark.exists() else []
