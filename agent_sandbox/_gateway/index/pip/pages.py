"""Reads an index's page for one package, and writes the one that the guest gets."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html import escape
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urldefrag, urljoin, urlsplit

from agent_sandbox._policy.packages import normalize_name

_FILENAME = re.compile(r"\w[\w.+!-]{0,240}\.(whl|tar\.gz|zip)", re.ASCII)
_HASH = re.compile(r"(sha256|sha384|sha512|md5)=[0-9a-f]{32,128}")
_MAX_SPECIFIER_CHARS = 200


@dataclass(frozen=True)
class Distribution:
    """One file of a package. Its URL may hold a token, and never reaches the guest."""

    filename: str
    url: str = field(repr=False)
    hash: str = ""
    requires_python: str = ""
    yanked: bool = False


def read_page(name: str, url: str, content_type: str, content: bytes) -> list[Distribution]:
    """Return the package's files, or raise ValueError if this is not an index page."""
    text = content.decode(errors="replace")
    parse = _from_json if "json" in content_type else _from_html
    try:
        files = list(parse(url, text))
    except (LookupError, TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise ValueError from error
    # JSON may hold a lone surrogate, which can be neither requested nor written into a page.
    return [file for file in files if file.url.isprintable() and belongs_to(name, file.filename)]


def belongs_to(name: str, filename: str) -> bool:
    """Return whether the file is one of that package's. `a-b-1.zip` is not one of `a`'s.

    `packaging`'s parsers of file names would refuse old versions that pip can still install.
    """
    if not _FILENAME.fullmatch(filename):
        return False
    if filename.endswith(".whl") and normalize_name(filename.partition("-")[0]) != name:
        return False
    return re.match(rf"{re.escape(name)}-v?[0-9]", normalize_name(filename)) is not None


def write_page(name: str, files: Iterable[Distribution]) -> str:
    """Return an index page whose links lead to the gateway."""
    links = "".join(_link(name, file) for file in files)
    return f"<!DOCTYPE html>\n<html><body>\n{links}</body></html>\n"


def _link(name: str, file: Distribution) -> str:
    fragment = f"#{file.hash}" if file.hash else ""
    attributes = f'href="/files/{name}/{quote(file.filename)}{fragment}"'
    if file.requires_python:
        attributes += f' data-requires-python="{escape(file.requires_python)}"'
    if file.yanked:
        attributes += ' data-yanked=""'
    return f"<a {attributes}>{file.filename}</a>\n"


def _from_json(url: str, text: str) -> Iterator[Distribution]:
    for file in json.loads(text)["files"]:
        digest = f"sha256={file.get('hashes', {}).get('sha256')}"
        yield _file(url, f"{file['url']}#{digest}", file.get("requires-python"), file.get("yanked"))


def _from_html(url: str, text: str) -> Iterator[Distribution]:
    page = _Page()
    page.feed(text)
    base = urljoin(url, page.base)
    for link in page.links:
        yield _file(
            base, link["href"] or "", link.get("data-requires-python"), "data-yanked" in link
        )


def _file(base: str, link: str, requires_python: object, yanked: object) -> Distribution:
    url, fragment = urldefrag(urljoin(base, link))
    digest = fragment.rpartition("#")[2]
    specifier = str(requires_python or "")[:_MAX_SPECIFIER_CHARS]
    return Distribution(
        filename=unquote(urlsplit(url).path.rpartition("/")[2]),
        url=url,
        hash=digest if _HASH.fullmatch(digest) else "",
        requires_python="".join(filter(str.isprintable, specifier)),
        yanked=bool(yanked),
    )


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.base = ""
        self.links: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "a" and attributes.get("href"):
            self.links.append(attributes)
        elif tag == "base":
            self.base = attributes.get("href") or ""
