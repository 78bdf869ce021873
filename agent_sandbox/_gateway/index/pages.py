"""Reads an index's page for one package, and writes the one that the guest gets."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html import escape
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urldefrag, urljoin, urlsplit

from agent_sandbox._policy.packages import normalised

_FILENAME = re.compile(r"\w[\w.+!-]{0,240}\.(whl|tar\.gz|zip)", re.ASCII)
_HASH = re.compile(r"(sha256|sha384|sha512|md5)=[0-9a-f]{32,128}")


@dataclass(frozen=True)
class Distribution:
    filename: str
    url: str = field(repr=False)
    hash: str = ""
    requires_python: str = ""
    yanked: bool = False


def read_page(name: str, url: str, kind: str, content: bytes) -> list[Distribution]:
    """The package's files. Raises ValueError if it is no such page."""
    text = content.decode(errors="replace")
    try:
        found = list(_from_json(url, text) if "json" in kind else _from_html(url, text))
    except (LookupError, TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise ValueError from error
    # JSON may hold half a character, which can be neither requested nor written into a page.
    sound = (file for file in found if file.url.isprintable())
    return [file for file in sound if belongs_to(name, file.filename)]


def belongs_to(name: str, filename: str) -> bool:
    """A folder of links holds the files of many packages: `a-b-1.zip` is not one of `a`."""
    is_named = re.match(rf"{re.escape(name)}-v?[0-9]", normalised(filename))
    if filename.endswith(".whl"):
        is_named = is_named if normalised(filename.partition("-")[0]) == name else None
    return bool(is_named and _FILENAME.fullmatch(filename))


def write_page(name: str, files: Iterable[Distribution]) -> str:
    links = (
        f'<a href="/files/{name}/{quote(file.filename)}{"#" if file.hash else ""}{file.hash}"'
        + (f' data-requires-python="{escape(file.requires_python)}"' * bool(file.requires_python))
        + (' data-yanked=""' * file.yanked)
        + f">{file.filename}</a>\n"
        for file in files
    )
    return f"<!DOCTYPE html>\n<html><body>\n{''.join(links)}</body></html>\n"


def _from_json(url: str, text: str) -> Iterator[Distribution]:
    for file in json.loads(text)["files"]:
        digest = f"sha256={file.get('hashes', {}).get('sha256')}"
        yield _file(url, f"{file['url']}#{digest}", file.get("requires-python"), file.get("yanked"))


def _from_html(url: str, text: str) -> Iterator[Distribution]:
    (page := _Page()).feed(text)
    base = urljoin(url, page.base)
    for link in page.links:
        yield _file(
            base, link["href"] or "", link.get("data-requires-python"), "data-yanked" in link
        )


def _file(base: str, link: str, requires_python: object, yanked: object) -> Distribution:
    url, fragment = urldefrag(urljoin(base, link))
    digest = fragment.rpartition("#")[2]
    return Distribution(
        unquote(urlsplit(url).path.rpartition("/")[2]),
        url,
        digest if _HASH.fullmatch(digest) else "",
        "".join(filter(str.isprintable, str(requires_python or "")[:200])),
        bool(yanked),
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
