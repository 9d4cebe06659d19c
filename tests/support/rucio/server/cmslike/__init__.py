"""What CMS's policy package allows or denies, and stock Rucio does not."""

SUPPORTED_VERSION = ">=41"


def get_algorithms():
    """At a CMS site a file's path is its LFN, whatever its scope."""
    return {"lfn2pfn": {"cmstfc": lambda scope, name, *_: name.lstrip("/")}}
