"""The repository's directories that tests read."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]
RELEASED_DIRECTORY = PROJECT_ROOT / "tests" / "released"
