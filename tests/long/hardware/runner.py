"""Runs stages one after another, each under a time limit, and sums them up in a table."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SKIPPED = 77  # A stage's exit status if this machine cannot run it, as in Automake.
GRACE = 1.0  # Seconds between SIGTERM, on which a stage shows its stack, and SIGKILL.


class Stage(NamedTuple):
    """The last line that `command` prints is the stage's result in the table."""

    name: str
    limit: float  # Seconds.
    command: list[str]
    is_prerequisite: bool = False  # Later stages would test nothing, or old code, if it failed.


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float = 0.0
    last_line: str = ""

    @property
    def is_bad(self):
        return self.status not in ("passed", "skipped")


def run_stages(stages, results: Path, environment, title="") -> int:
    """The exit status. `results` gets a log for each stage, and the table as far as it is known."""
    # A stage has a session of its own, so only this process can end it. A handler that raised
    # could lose one that is just starting.
    signals = []
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: signals.append(number))
    results.mkdir(parents=True, exist_ok=True)
    outcomes = [Outcome(stage.name, "not run") for stage in stages]
    summary = results / "summary.txt"
    summary.write_text(title + _table(outcomes))
    for number, stage in enumerate(stages):
        print(f"\n=== {stage.name}: at most {stage.limit:g} s", flush=True)
        outcomes[number] = _run(stage, results / f"{stage.name}.log", environment, signals)
        summary.write_text(title + _table(outcomes))
        if signals or (stage.is_prerequisite and outcomes[number].is_bad):
            break
    print(f"\n{title}{_table(outcomes)}The logs are in {results}.", flush=True)
    return 128 + signals[0] if signals else int(any(outcome.is_bad for outcome in outcomes))


def _run(stage, log, environment, signals):
    start = time.monotonic()
    # A file and not a pipe, which a stray child could hold open.
    with log.open("wb") as writer, log.open("rb") as reader:
        process = subprocess.Popen(
            stage.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            start_new_session=True,
        )
        try:
            in_time = _follow(process, reader, start + stage.limit, signals)
            lines = log.read_text(errors="replace").strip().splitlines()
            if not in_time:
                os.killpg(process.pid, signal.SIGTERM)
                _follow(process, reader, time.monotonic() + GRACE)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # It may be stuck in the GPU's driver.
                process.wait(GRACE)
    status = {0: "passed", SKIPPED: "skipped"}.get(process.returncode, "FAILED")
    seconds, last_line = time.monotonic() - start, lines[-1].strip("= ") if lines else ""
    if not in_time:
        status = "STOPPED" if signals else "TIMED OUT"
    return Outcome(stage.name, status, seconds, last_line)


def _follow(process, log, deadline, signals=()):
    """Echo the log until the process ends. It is not reaped, so its group keeps its number."""
    while True:
        has_ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        sys.stdout.buffer.write(log.read())
        sys.stdout.buffer.flush()
        if has_ended or signals or time.monotonic() > deadline:
            return bool(has_ended)
        time.sleep(0.05)


def _table(outcomes):
    rows = [f"{'Stage':<11}{'Status':<10}{'Seconds':>7}  Result"]
    rows += [
        f"{name:<11}{status:<10}{seconds:7.0f}  {last_line[:200]}".rstrip()
        for name, status, seconds, last_line in outcomes
    ]
    return "\n".join(rows) + "\n"
