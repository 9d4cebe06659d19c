"""Where CMS's permissions differ. None leaves a question to Rucio's generic ones."""

from rucio.core.account import get_account
from rucio.core.rse import list_rse_attributes
from rucio.core.rse_expression_parser import parse_expression


def has_permission(issuer, action, kwargs, session=None):
    from rucio.core.permission import PermissionResult  # That module imports this one.

    if action == "add_rule" and (objection := _objection(issuer, kwargs, session)):
        return PermissionResult(False, objection)
    return True if action == "add_replicas" and kwargs["rse"].endswith("_Temp") else None


def _objection(issuer, rule, session):
    nodes = parse_expression(rule["rse_expression"], filter_={"vo": issuer.vo}, session=session)
    guarded = any(list_rse_attributes(node["id"], session=session).get("requires_approval") for node in nodes)
    if guarded and not rule["ask_approval"]:
        return "This node takes only approved rules."
    if rule["lifetime"] is not None:
        return any(node["rse"].endswith("_Tape") for node in nodes) and "A rule on tape may not expire."
    owner = type(issuer)(str(rule["account"]), vo=issuer.vo)
    is_personal = get_account(owner, session=session).account_type.name == "USER"
    return (is_personal or "_local" in owner.external) and "This account's rules must expire."
