"""Requirements as packages declare them, which strangers write."""

import pytest

from agent_sandbox._policy.packages import allows, is_valid_name, parse_requirement


@pytest.mark.parametrize(
    ("text", "package", "for_extras"),
    [
        ("Zope.Interface", "zope-interface", []),
        ("Middle_Part[Fast, x_y] (>=1)", "middle-part[fast,x-y]", []),
        ("a @ https://files.test/a-1.zip", "a", []),
        ("a; python_version < '3'", "a", []),
        (
            "a; python_version < '3' and (extra == 'Dev_Tools' or extra=='b')",
            "a",
            ["b", "dev-tools"],
        ),
        ("pytz>dev", "pytz", []),
        ("a[b] (>=1.0.*) ; extra == 'c'", "a[b]", ["c"]),
        ("a;\n extra == 'b'", "a", ["b"]),
    ],
)
def test_standard_and_legacy_requirements_are_read_alike(text, package, for_extras):
    parsed = parse_requirement(text)
    assert (str(parsed.package), sorted(parsed.for_extras)) == (package, for_extras)


@pytest.mark.parametrize("text", ["", "-e .", "# a comment", "./folder"])
def test_a_line_that_names_no_package_is_neither_read_nor_allowed(text):
    assert parse_requirement(text) is None
    assert not allows(["*"], text)


@pytest.mark.parametrize(
    "marker",
    [
        "(" * 490,
        "(" * 10**5,
        r"os_name == '\x'",
        r"os_name == '\d'",
        "os_name == '\0'",
        "os_name == '\ud800'",
    ],
    ids=["nested", "long", "bad-escape", "unknown-escape", "nul", "surrogate"],
)
def test_a_malformed_marker_causes_no_error_and_no_warning(marker, recwarn):
    assert parse_requirement(f"a; {marker}").package.name == "a"
    assert not recwarn.list


def test_a_valid_name_is_canonical_and_short():
    names = ["a", "a-1", "a" * 128, "a" * 129, "", "-a", "a-", "A", "a_b", "\xe9"]
    assert list(filter(is_valid_name, names)) == names[:3]
