"""A job in a model schedd's queue. Constraints and policies are evaluated by HTCondor's own library."""

from functools import lru_cache

import classad2

IDLE, RUNNING, REMOVED, COMPLETED, HELD = 1, 2, 3, 4, 5
BY_USER, BY_POLICY, SPOOLING = 1, 3, 16
_NOW = "ModelTime"


@lru_cache(maxsize=2000)
def _parsed(text):
    """The library's time() would read the machine's clock."""
    return classad2.ExprTree(text.replace("time()", _NOW))


@lru_cache(maxsize=2000)
def constant(text):
    value = _parsed(text).eval()
    return value if type(value) in (str, int, float, bool) else None


def commands_in(description):
    return dict(line.split(" = ", 1) for line in description.splitlines() if " = " in line)


class Job:
    def __init__(self, schedd, cluster, commands):
        self.schedd, self.story = schedd, schedd.story
        self.cluster, self.commands = cluster, commands
        given = {name[3:]: text for name, text in commands.items() if name.startswith("MY.")}
        values = {name: constant(text) for name, text in given.items()}
        self.values = {name: value for name, value in values.items() if value is not None}
        self._ad = classad2.ClassAd(f"[{';'.join(f'{name}={given[name]}' for name in self.values)}]")
        self._time = None
        self.set(ClusterId=cluster, QDate=int(self.story.now), NumJobStarts=0)

    @property
    def status(self):
        return self.values["JobStatus"]

    def set(self, **values):
        """None deletes an attribute."""
        for name, value in values.items():
            if value is not None:
                self.values[name] = self._ad[name] = value
            elif self.values.pop(name, None) is not None:
                del self._ad[name]

    def enter(self, status, **values):
        self.set(JobStatus=status, EnteredCurrentStatus=int(self.story.now), **values)
        self.schedd.changes += 1

    def evaluate(self, text):
        if "time()" in text and self._time != int(self.story.now):
            self._time = self._ad[_NOW] = int(self.story.now)
        return _parsed(text).eval(self._ad)

    def matches(self, constraint):
        return self.evaluate(constraint) is True

    def policy(self, command):
        return command in self.commands and self.matches(self.commands[command])

    def shown(self, projection):
        return {name: self.values[name] for name in projection if name in self.values}

    def remove(self, reason):
        self.enter(REMOVED, RemoveReason=reason)

    def moves(self):
        """Yield what it can do next by itself."""
        if self.status in (REMOVED, COMPLETED) and not self.policy("leave_in_queue"):
            yield self.leave

    def leave(self):
        self.schedd.history.append(self.schedd.queue.pop(self.cluster))
        self.schedd.changes += 1
