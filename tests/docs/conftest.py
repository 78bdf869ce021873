import sys
from pathlib import Path

# `pages` is shared with reader.py, which runs as a script.
sys.path.insert(0, str(Path(__file__).parent))
