"""Gathers from the log what `sandbox policy suggest` needs."""

from collections import defaultdict

from sandbox.cli.policy_replay import Replay
from sandbox.models import Call
from sandbox.policy import Judge
from sandbox.policy.simulation import Validate
from sandbox.policy.suggestions import History
from sandbox.store import runs
from sandbox.store.database import Sql


def read_log(judge: Judge, validate: Validate, sql: Sql, every_run: bool) -> History:
    history, replay = History(judge), Replay(judge, validate, sql)
    for opening in replay.openings(None, every_run):
        answers: defaultdict[str, set[str]] = defaultdict(set)
        for record in runs.records(sql, opening.run_id):
            details = record.details
            history.add_use(record.tool, details.connections)
            if details.action:
                answers[record.call_id].add(details.action)
        for record, _, memory in replay.decisions(opening):
            if record.tool in judge.facts and (arguments := record.details.arguments) is not None:
                call = Call(record.call_id, record.run_id, record.tool, arguments)
                history.add_call(call, opening.details.context, memory, answers[call.id])
    return history
