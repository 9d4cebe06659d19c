"""Stock Rucio refuses a rule that asks for approval and names several storage nodes."""

from rucio.core.account import has_account_attribute


def auto_approve(rule, did, session):
    return not has_account_attribute(rule["account"], "needs_approval", session=session)
