"""Users may register copies in temporary storage. None leaves a question to Rucio's generic permissions."""


def has_permission(issuer, action, kwargs, session=None):
    return True if action == "add_replicas" and kwargs["rse"].endswith("_Temp") else None
