from campus_rules.rules import Rules
from worker.api import JOBS, Action, Context, Done, Refuse


class BudgetCheck(Action):
    offline = True  # so `taskworker plan` runs it too
    needs = (JOBS,)  # so no worker starts with it before Splitter

    def run(self, context: Context) -> Done:
        limit = context.settings.of(Rules).max_core_hours
        _, nodes = context.round_jobs()
        hours = sum(node.asked.cores * node.asked.runtime_min for node in nodes.values()) / 60
        if hours > limit:
            raise Refuse(
                f"The task asks for {hours:.0f} core hours; the limit is {limit}. Lower maxJobRuntimeMin.",
                "over_budget",
            )
        return Done(f"{hours:.0f} of {limit} core hours.")
