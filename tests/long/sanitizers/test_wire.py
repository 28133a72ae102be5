"""A little fuzzing of each wire parser, and the inputs with which fuzzing has found a fault."""

import pytest

from tests.long.fuzz import wire

RUNS = {"frames": 3000, "control": 300, "hello": 300, "stream": 1500, "packets": 3000}

# As tests/long/fuzz/stream.cpp reads them: rank 1 sends 16 words, and rank 0 receives them.
A_MESSAGE = [1, 1, 0, 0, 3, 1]
ALTER_IT = [0, 4, 1, 0, 0]
FINDINGS = {
    "a message with one word of its sixteen": ("stream", [*A_MESSAGE, *ALTER_IT, 3, 1]),
    "the same before its receive": (
        "stream",
        [1, 1, 2, 0, 3, 1, *ALTER_IT, 3, 1, 0, 0, 5, 1, 1, 1, 0, 3, 1],
    ),
}


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    wire.write_script(folder)

    def fuzz(parser, *arguments):
        result = wire.fuzz(folder, parser, *arguments, capture_output=True, errors="replace")
        assert result.returncode == 0, result.stderr[-8000:]

    return fuzz


@pytest.mark.parametrize("parser", wire.PARSERS)
def test_a_short_run_finds_nothing(fuzz, parser):
    fuzz(parser, "-seed=1", f"-runs={RUNS[parser]}")


@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding_stays_fixed(fuzz, name, tmp_path):
    parser, choices = FINDINGS[name]
    (tmp_path / "input").write_bytes(bytes(choices))
    fuzz(parser, tmp_path / "input")
