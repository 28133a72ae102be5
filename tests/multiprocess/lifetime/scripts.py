"""Run a whole program, to see how it ends."""

import textwrap
from contextlib import closing

from tests.support.shell import Shell


def run(folder, source, *command, **options):
    """The status and all output of a script, by default on two ranks."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    with closing(Shell(folder)) as shell:
        done = shell.run(*command or ("run", "-n", 2), "script.py", **options)
    return done.returncode, (done.stdout + done.stderr).decode()
