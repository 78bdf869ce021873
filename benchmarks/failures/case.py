"""What a case is, and the helpers that write the many similar files of its project."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

NAMES = (
    "accounts",
    "addresses",
    "alerts",
    "audits",
    "baskets",
    "bundles",
    "carriers",
    "catalogs",
    "coupons",
    "customers",
    "deliveries",
    "errors",
    "exports",
    "failures",
    "invoices",
    "ledgers",
    "messages",
    "orders",
    "payments",
    "prices",
    "products",
    "quotes",
    "receipts",
    "refunds",
    "reports",
    "returns",
    "reviews",
    "shipments",
    "suppliers",
    "taxes",
    "vouchers",
    "warehouses",
)


@dataclass(frozen=True)
class Case:
    """A project, a bash command that fails in it, and a part of the line that says why."""

    name: str
    files: Mapping[str, str | bytes]
    command: str
    label: str


def text(template: str, name: str = "", number: int = 0) -> str:
    """Dedent a file's text, and fill in `@name@`, `@Name@`, `@NAME@` and `@n@`."""
    filled = textwrap.dedent(template).removeprefix("\n")
    values = {"name": name, "Name": name.title(), "NAME": name.upper(), "n": str(number)}
    for key, value in values.items():
        filled = filled.replace(f"@{key}@", value)
    return filled


def repeated(template: str, names: Sequence[str] = NAMES) -> str:
    """Return one text that holds the template once for each name."""
    return "".join(text(template, name, number) for number, name in enumerate(names, 1))


def each(path: str, template: str, names: Sequence[str] = NAMES) -> dict[str, str]:
    """Return one file for each name."""
    return {text(path, name): text(template, name, number) for number, name in enumerate(names, 1)}


def edited(files: Mapping[str, str], path: str, old: str, new: str) -> dict[str, str]:
    """Return the files with a mistake made in one of them."""
    if old not in files[path]:
        raise ValueError("The text to replace is not in the file.")
    return {**files, path: files[path].replace(old, new, 1)}
