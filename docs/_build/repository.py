"""A MkDocs hook that brings the files outside docs/ into the site.

Pages link by their paths in the repository, so that they also read well in a clone. In the site, the
README is the home page, and any other file that a page links to is under `repository/`.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
RELATIVE_LINK = re.compile(r"\[([^\]\n]*)\]\(([\w./-]+)(#[\w.-]+)?\)")


def site_path(path):
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # A browser shows a .txt file, where it would download a .py.
    return f"repository/{path}" if path.endswith(".md") else f"repository/{path}.txt"


def relink(path):
    """Returns a page's text with the site's links, and the files that those name."""
    targets = []

    def replace(link):
        label, name, anchor = link.groups("")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
        if (ROOT / target).is_dir():
            return label
        if (ROOT / target).is_file():  # MkDocs reports the others.
            targets.append(target)
        relative = posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")
        return f"[{label}]({relative}{anchor})"

    return RELATIVE_LINK.sub(replace, (ROOT / path).read_text()), targets


def on_files(files, config):
    waiting = ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done:
            continue
        done.add(path)
        if path.endswith(".md"):
            content, targets = relink(path)
            waiting += targets
        else:
            content = (ROOT / path).read_bytes()
        original = files.get_file_from_path(site_path(path))
        if original is not None:
            files.remove(original)
        files.append(File.generated(config, site_path(path), content=content))
    return files
