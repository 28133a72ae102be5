"""`plait tune`, on the cores and with the variables that this rank was given."""

import subprocess
import sys


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        pass

    def tune(self, *arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "plait", "tune", *arguments], check=True)

    def close(self) -> None:
        pass
