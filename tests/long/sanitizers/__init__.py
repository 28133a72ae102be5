"""The checks of `make sanitize`, which builds what they need."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build" / "sanitizers"
