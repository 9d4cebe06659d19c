"""The faults that take data away, and the commands that users and operators type at any moment."""

from functools import partial
from pathlib import Path

from tests.chaos.data_audit import Run
from tests.chaos.faults import LIVE_DAGS, Faults
from tests.chaos.spool import SPOOLS, cut_short, root_of
from worker.cli.repair import rebuild
from worker.errors import Refuse
from worker.model.jobs import JobState
from worker.stack.pool import SCHEDDS


class DataFaults(Faults):
    KINDS = (
        *Faults.KINDS,
        *("lose_report", "cut_report", "lose_result", "cut_result", "fill_spool", "force_out_dag"),
        *("lose_kept_report", "cut_kept_report", "lose_kept_result", "cut_kept_result", "lose_stored_file"),
        *("recover", "force", "repair", "purge", "kill_job"),
    )

    def __init__(self, users, ambush, *arguments):
        super().__init__(*arguments)
        self._users, self._client, self._ambush = users, users.client, ambush
        self.undone = set()
        """The runs that may be repeated although they have succeeded."""
        self.refused = []

    # At a schedd.

    def lose_report(self):
        return self._ambush.lay("report", Path.unlink)

    def cut_report(self):
        return self._ambush.lay("report", cut_short)

    def lose_result(self):
        return self._ambush.lay("result", Path.unlink)

    def cut_result(self):
        return self._ambush.lay("result", cut_short)

    def fill_spool(self):
        if self._is_struck("spool") or not (victim := self._victim(LIVE_DAGS)):
            return False
        spool = SPOOLS[SCHEDDS.index(victim[0])]
        return self._fill("spool", root_of(self._pool) / "pool" / spool / "ballast")

    def force_out_dag(self):
        """`condor_rm -forcex` deletes its spool folder, with all that has not been collected."""
        if not (victim := self._victim(LIVE_DAGS)):
            return False
        schedd, dag = victim
        for ad in self._pool.queue(dag, ["CRAB_ReqName", "CRAB_Attempt"], [schedd]):
            name, jobs = ad["CRAB_ReqName"], self._client.status(ad["CRAB_ReqName"]).jobs.values()
            at_risk = (job.id for job in jobs if job.state is not JobState.FINISHED)
            self.undone.update(Run(name, job_id, int(ad["CRAB_Attempt"])) for job_id in at_risk)
        self._pool.act(schedd, "Remove", dag)
        return bool(self._pool.act(schedd, "RemoveX", dag))

    # After the collection.

    def lose_kept_report(self):
        return self._damage_artifact("report", Path.unlink)

    def cut_kept_report(self):
        return self._damage_artifact("report", cut_short)

    def lose_kept_result(self):
        return self._damage_artifact("result", Path.unlink)

    def cut_kept_result(self):
        return self._damage_artifact("result", cut_short)

    def _damage_artifact(self, kind, damage):
        for sent, name, job in self._finished_jobs(lambda sent: kind == "report" or not sent.order.stored):
            if (path := self._store / name / getattr(job.last_attempt, kind)).exists():
                return self._damage(sent, Run(name, job.id, job.round.number), path, damage)
        return False

    def lose_stored_file(self):
        for sent, name, job in self._finished_jobs(lambda sent: sent.order.stored):
            for output in self._client.outputs(name).outputs:
                if (output.task, output.job) == (name, job.id):
                    path = self._users.at_storage(output)
                    return self._damage(sent, Run(name, job.id, job.round.number), path, Path.unlink)
        return False

    def _damage(self, sent, run, path, damage):
        """Nothing can know of it until its user types `outputs --verify`."""

        def verify():
            self._client.outputs(sent.names[0], verify=True)
            sent.is_unverified = False

        damage(path)
        self.undone.add(run)
        sent.is_unverified = True
        sent.reopen()
        return self._later(0, 10, f"outputs of {run.task}", verify)

    def _finished_jobs(self, fits):
        for sent in filter(fits, self._candidates()):
            name = self._rng.choice(sent.names)
            if jobs := [j for j in self._client.status(name).jobs.values() if j.state is JobState.FINISHED]:
                yield sent, name, self._rng.choice(jobs)

    def _candidates(self):
        """Return the tasks in random order. Half of the time those that are under way come first."""
        present = [s for s in self._users.sent if s.outcome not in ("purged", "gone") and not s.is_unverified]
        self._rng.shuffle(present)
        return sorted(present, key=lambda sent: bool(sent.outcome)) if self._rng.random() < 0.5 else present

    # Commands. A refusal is as good an outcome as any.

    def _typed(self, kind, command):
        try:
            command()
        except Refuse:
            self.refused.append(kind)
        return True

    def recover(self):
        """A whole task has nothing to recover, so most of the time another one is chosen."""
        candidates = self._candidates()
        if self._rng.random() < 0.75:
            candidates.sort(key=lambda sent: sent.outcome == "whole")
        for sent in candidates:
            sent.reopen()
            return self._typed("recover", lambda: self._client.recover(self._rng.choice(sent.names)))  # noqa: B023
        return False

    def force(self):
        for sent, name, job in self._finished_jobs(lambda _: True):
            run = Run(name, job.id, job.round.number)
            self.undone.add(run)  # first, since the reply may be lost
            sent.reopen()
            try:
                self._users.resubmit(sent, name, [job.id], force=True)
            except Refuse:
                self.undone.discard(run)
                self.refused.append("force")
            return True
        return False

    def kill_job(self):
        """One that shares its slot, or is to."""
        for sent in (sent for sent in self._candidates() if sent.order.per_slot > 1 and not sent.outcome):
            jobs = self._client.status(sent.names[-1]).jobs.values()
            if ids := [job.id for job in jobs if not (job.state.final or job.has_succeeded)]:
                return self._typed(
                    "kill", partial(self._client.kill, sent.names[-1], [self._rng.choice(ids)])
                )
        return False

    def repair(self):
        """Of a task that is most likely sound. `damage_record` is followed by a repair too."""
        names = [name for sent in self._candidates()[:1] for name in sent.names]
        return bool(names) and self._typed("repair", lambda: rebuild(self._service.services, names[-1]))

    def purge(self):
        for sent in self._candidates():
            names = self._rng.choice((sent.names, sent.names[-1:]))
            sent.is_purge_asked = True
            sent.reopen()
            if self._service.cli("purge", *names, "--yes", check=None).returncode == 2:
                sent.is_purge_asked = False
                self.refused.append("purge")
            return True
        return False
