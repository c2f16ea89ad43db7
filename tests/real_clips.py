"""Real Kandinsky 5 clips are not in the repository. docs/development.md says what their folder holds."""

import os
from pathlib import Path

REAL_CLIPS = Path(folder).resolve() if (folder := os.environ.get("DISTILLGATE_TEST_CLIPS")) else None
