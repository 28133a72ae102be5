"""Counts what many rounds did, which shows whether they reached what they are meant to test."""

from collections import Counter

from tests.long.chaos.oracle import History

_STEPS = {"init": "start-up", "joined": "calls", "error": "calls", "shrink": "shrink"}

# A round in which the machine stood still excuses most errors, and so tests little.
MAX_EXCUSED_SHARE = 0.5


class Summary:
    def __init__(self):
        titles = ["Layouts", "Faults", "Struck during", "Errors", "Outcomes", "Load", "Findings"]
        self.tables = {title: Counter() for title in titles}
        self.failed = []
        self.played = self.excused = 0

    def skip(self, reason):
        self.tables["Outcomes"][f"skipped: {reason}"] += 1

    def add(self, outcome):
        tables, history = self.tables, History(outcome.script, outcome.pace, outcome.events)
        self.played += 1
        self.excused += history.stood_still
        tables["Layouts"][outcome.script.layout] += 1
        for rank, strike in history.strikes.items():
            tables["Faults"][history.faults[rank].name] += 1
            steps = [e for e in history.all(*_STEPS) if e.rank == rank and e.time <= strike.time]
            tables["Struck during"][_STEPS[steps[-1].what]] += 1
        tables["Errors"].update(error.kind for error in history.errors)
        tables["Outcomes"][_ending(history)] += 1
        tables["Load"]["rounds with longer timeouts"] += outcome.pace > 1
        tables["Load"]["rounds in which the machine stood still"] += history.stood_still
        early = any(map(history.is_from_load, history.errors))
        tables["Load"]["rounds with an error put down to it"] += early
        tables["Findings"].update({finding.rule for finding in outcome.findings})
        if outcome.findings:
            self.failed.append(outcome.script.seed)

    def is_too_lenient(self):
        return self.excused > MAX_EXCUSED_SHARE * self.played

    def __str__(self):
        lines = []
        for title, table in self.tables.items():
            rows = [f"{count:7}  {name}" for name, count in sorted(table.items())]
            lines += [title, *(rows or ["   none"])]
        return "\n".join(lines)


def _ending(history):
    if history.all("hung"):
        return "hung"
    if not history.errors and history.survivors:
        return "went on with no error"
    if rolls := list(filter(None, history.survivors.values())):
        return f"went on after {len(rolls[0].lineage) - 1} shrink(s)"
    if not history.all("joined"):
        return "start-up failed"
    return "no majority" if history.all("gave up") else "no rank left"
