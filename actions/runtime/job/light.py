"""The standard library, for the modules that every job loads. Importing it takes longer than a short job.

So a large module is imported only at its first use, and the small one below it serves where that is enough.
"""

import sys

__all__ = [
    "IO",
    "Any",
    "Callable",
    "Collection",
    "Dict",
    "ElementTree",
    "FrozenSet",
    "Iterable",
    "Iterator",
    "List",
    "Mapping",
    "NamedTuple",
    "Optional",
    "Sequence",
    "Set",
    "Tuple",
    "c_json",
    "fnmatch",
    "json",
    "re",
    "shutil",
    "signal",
    "socket",
    "tarfile",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket as socket
    import fnmatch
    import json
    import re
    import shutil
    import signal
    import tarfile
    from typing import (
        IO,
        Any,
        Callable,
        Collection,
        Dict,
        FrozenSet,
        Iterable,
        Iterator,
        List,
        Mapping,
        NamedTuple,
        Optional,
        Sequence,
        Set,
        Tuple,
    )
    from xml.etree import ElementTree

    c_json: Any
else:
    import _json as c_json
    import _signal as signal
    import _socket as socket

    class _AtFirstUse:
        def __init__(self, module):
            self._module = module

        def __getattr__(self, name):
            __import__(self._module)
            setattr(self, name, getattr(sys.modules[self._module], name))
            return getattr(self, name)

    class _Annotation:
        def __getitem__(self, _):
            return self

    class NamedTuple:
        """It has the fields and `_replace`, but is no tuple."""

        def __init__(self, *values, **named):
            vars(self).update(zip(type(self).__annotations__, values), **named)

        def _replace(self, **changes):
            return type(self)(**{**vars(self), **changes})

    fnmatch, json, re, shutil, tarfile = map(_AtFirstUse, ("fnmatch", "json", "re", "shutil", "tarfile"))
    ElementTree = _AtFirstUse("xml.etree.ElementTree")
    IO = Any = Callable = Collection = Dict = FrozenSet = Iterable = Iterator = _Annotation()
    List = Mapping = Optional = Sequence = Set = Tuple = Any
