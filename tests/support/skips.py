"""A pytest plugin that fails a run in which a test was skipped for a reason that is not listed."""

import pytest


class AllowedSkips:
    def __init__(self, file):
        lines = map(str.strip, file.read_text().splitlines())
        self._file = file
        self._allowed = [line for line in lines if line and not line.startswith("#")]
        self._others = []

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            *_, reason = report.longrepr
            if not any(each in reason for each in self._allowed):
                self._others.append(f"{report.nodeid}: {reason}")

    pytest_collectreport = pytest_runtest_logreport  # A whole module may be skipped.

    def pytest_sessionfinish(self, session):
        if self._others:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self._others:
            terminalreporter.section(f"skips that {self._file} does not allow", red=True)
            terminalreporter.line("\n".join(self._others))
