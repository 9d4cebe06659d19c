from worker.api import JobShaper, Resources, TaskRequest, Value, replace


class CampusJobs(JobShaper):
    def attributes(self, request: TaskRequest, asked: Resources) -> dict[str, Value]:
        return {"CostCentre": f"physics/{request.user.name}"}

    def resources(self, request: TaskRequest, asked: Resources) -> Resources:
        return replace(asked, memory_mb=max(asked.memory_mb, 300))

    def banned_sites(self, request: TaskRequest, asked: Resources) -> list[str]:
        return [] if request.payload.gpu else ["*_Gpu"]
