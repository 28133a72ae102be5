"""Files that others wrote. They lie beside the project, where they are to be had."""

from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"

needs_data = pytest.mark.skipif(
    not (DATA / "schedules").is_dir(), reason="the published schedules are not in ../shared/data"
)


def verdicts():
    """Whether each published or faulty schedule is right, by its path."""
    folder, found = DATA / "schedule-faults", {}
    for line in (folder / "VERDICTS.tsv").read_text().splitlines()[1:]:
        pattern, verdict, _ = line.split("\t")
        for path in sorted((folder / pattern).parent.glob(Path(pattern).name)):
            found.setdefault(path.resolve(), verdict == "right")
    return found
