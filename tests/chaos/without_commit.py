"""A worker with the commit step taken out, to show that the audit can fail."""

import actions.submitter
from tests.support.faulty_worker import app

__all__ = ["app"]

actions.submitter._commit = lambda record, number, _token, cluster, _description: record.with_round(
    number, cluster=cluster
)
