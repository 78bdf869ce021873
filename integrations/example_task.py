"""The task that each framework's example gives its agent, and how the outcome is printed."""

import csv
import io
import sys
import unicodedata
from pathlib import Path

from agent_sandbox import Sandbox
from cookbook import models

QUESTION = (
    "Look at /inputs/data.csv with pandas. How many rows does it have, and what are the commonest "
    "values of the text column that has the fewest distinct values?"
)
# What the scripted model runs. The second call uses the first one's variable.
SCRIPT = [
    "import pandas as pd\ndf = pd.read_csv('/inputs/data.csv')\ndf.dtypes",
    """\
text = df.select_dtypes(exclude="number")
column = (df if text.empty else text).nunique().idxmin()
commonest = ", ".join(f"{v} ({n:,})" for v, n in df[column].value_counts().head(3).items())
print(f"{len(df):,} rows. The commonest values of {column}: {commonest}.")
""",
]


def command_line(description):
    """The choice of model, and the sandbox's inputs."""
    parser = models.command_line(description)
    parser.add_argument("--csv", type=Path, help="default: the Unicode character database")
    arguments = parser.parse_args()
    if arguments.csv and not arguments.csv.is_file():
        parser.error(f"{arguments.csv} is not a file")
    return arguments, {"data.csv": arguments.csv or unicode_characters()}


def unicode_characters():
    """Every named character, from the copy of the Unicode database that Python carries."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["code_point", "name", "category", "bidirectional_class"])
    for character in map(chr, range(sys.maxunicode + 1)):
        if name := unicodedata.name(character, None):
            kinds = unicodedata.category(character), unicodedata.bidirectional(character)
            table.writerow([ord(character), name, *kinds])
    return text.getvalue().encode()


def report(answer, results):
    print(f"Answer: {answer.strip()}")
    with Sandbox() as sandbox:  # the tool's arguments, so the same choice of backend
        print(f"Isolation: {sandbox.isolation} ({sandbox.backend})")
    if not results or not results[-1].ok:
        sys.exit("The agent's code did not run to its end.")
