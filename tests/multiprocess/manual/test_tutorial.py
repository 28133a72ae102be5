"""The tutorial, followed as a reader would: its files are saved, and its commands are run."""

import re
import shlex
from pathlib import Path

from tests.support.shell import without_progress

TEXT = (Path(__file__).parents[3] / "docs/guides/tutorial.md").read_text()


def edit(path, lines):
    old, new = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def follow(shell, command, shown):
    words, _, target = command.partition(" > ")
    done = shell.run(*shlex.split(words)[1:])
    if target:
        (shell.folder / target).write_bytes(done.stdout)
    printed = without_progress(done.stderr.decode()) + ("" if target else done.stdout.decode())
    pattern = ".*".join(map(re.escape, shown.replace("\n...", "...").split("...")))
    assert re.fullmatch(pattern, printed, re.DOTALL), printed
    assert done.returncode == ("is wrong" in shown)


def test_the_tutorial_does_what_it_shows(shell):
    commands = 0
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", TEXT, re.DOTALL):
        first, *rest = block.splitlines(keepends=True)
        if kind == "python":
            (shell.folder / first.strip("# \n")).write_text(block)
        elif kind == "diff":
            edit(shell.folder / first.strip("# \n"), rest)
        else:
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
                follow(shell, command, shown)
                commands += 1
    assert commands == TEXT.count("\n$ plait ") > 5
