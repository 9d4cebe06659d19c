"""The standard library, for the modules that every job loads. Importing it takes longer than a short job.

So a large module is imported only at its first use, and the small one below it serves where that is enough.
Of contextlib and threading, the little that every job uses is written out here.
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
    "contextlib",
    "fnmatch",
    "json",
    "re",
    "shutil",
    "signal",
    "socket",
    "tarfile",
    "threading",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _socket as socket
    import contextlib
    import fnmatch
    import json
    import re
    import shutil
    import signal
    import tarfile
    import threading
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
    import _thread

    class _AtFirstUse:
        def __init__(self, module, **own):
            vars(self).update(own, _module=module)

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

    class _Suppress:
        def __init__(self, *kinds):
            self._kinds = kinds

        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            return isinstance(error, self._kinds)

    class _Managed:
        def __init__(self, generator):
            self._generator = generator

        def __enter__(self):
            return next(self._generator)

        def __exit__(self, kind, error, traceback):
            try:
                self._generator.throw(error) if kind else next(self._generator)
            except StopIteration as end:
                return end is not error
            raise RuntimeError("generator didn't stop")

    def _contextmanager(function):
        return lambda *values, **named: _Managed(function(*values, **named))

    class _Event:
        """It is set only once."""

        def __init__(self):
            self._unset = _thread.allocate_lock()
            self._unset.acquire()
            self.set = self._unset.release

        def wait(self, timeout=None):
            is_set = self._unset.acquire(timeout=-1 if timeout is None else timeout)
            if is_set:
                self.set()
            return is_set

    class _Thread:
        """It is always a daemon, and takes no signals."""

        def __init__(self, *, target, daemon, args=()):
            self._call, self._ended = lambda: target(*args), _Event()
            self.join = self._ended.wait

        def start(self):
            # The thread inherits this mask. A signal that it took would not end the main thread's wait.
            usual = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
                _thread.start_new_thread(self._run, ())
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, usual)

        def _run(self):
            try:
                self._call()
            finally:
                self._ended.set()

    contextlib = _AtFirstUse("contextlib", suppress=_Suppress, contextmanager=_contextmanager)
    threading = _AtFirstUse("threading", Lock=_thread.allocate_lock, Event=_Event, Thread=_Thread)
    fnmatch, json, re, shutil, tarfile = map(_AtFirstUse, ("fnmatch", "json", "re", "shutil", "tarfile"))
    ElementTree = _AtFirstUse("xml.etree.ElementTree")
    IO = Any = Callable = Collection = Dict = FrozenSet = Iterable = Iterator = _Annotation()
    List = Mapping = Optional = Sequence = Set = Tuple = Any
