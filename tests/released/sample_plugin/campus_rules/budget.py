from campus_rules.rules import read_rules
from worker.contracts.actions import Action, Context, Done
from worker.errors import Refuse


class BudgetCheck(Action):
    offline = True  # so `taskworker plan` runs it too

    def run(self, context: Context) -> Done:
        limit = read_rules(context.settings).max_core_hours
        _, nodes = context.round_jobs()
        hours = sum(node.asked.cores * node.asked.runtime_min for node in nodes.values()) / 60
        if hours > limit:
            raise Refuse(
                f"The task asks for {hours:.0f} core hours; the limit is {limit}. Lower maxJobRuntimeMin.",
                "over_budget",
            )
        return Done(f"{hours:.0f} of {limit} core hours.")
