"""Failing runs of pip."""

import io
import zipfile
from collections.abc import Sequence

from case import NAMES, Case, each, edited, repeated, text

# With a target, pip leaves the environment that runs the benchmark alone.
_INSTALL = "python -m pip install --no-index --no-build-isolation --target site"
_PYPROJECT = """
    [build-system]
    requires = ["setuptools"]
    build-backend = "setuptools.build_meta"

    [project]
    name = "shop-@name@"
    version = "1.4.0"
    dependencies = []
    """


def _wheel(name: str, version: str, requires: Sequence[str] = ()) -> dict[str, bytes]:
    stem = f"{name.replace('-', '_')}-{version}"
    members = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {requirement}\n" for requirement in requires),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for member, content in members.items():
            wheel.writestr(zipfile.ZipInfo(f"{stem}.dist-info/{member}"), content)
    return {f"wheels/{stem}-py3-none-any.whl": archive.getvalue()}


# This package builds, with warnings from each part of its extension.
_EXTENSION = {
    "pyproject.toml": text(_PYPROJECT, "native"),
    "setup.py": text("""
        from glob import glob
        from setuptools import Extension, setup

        sources = sorted(glob("native/*.c"))
        speedups = Extension("shop._speedups", sources, extra_compile_args=["-Wall", "-O0"])
        setup(packages=["shop"], ext_modules=[speedups])
        """),
    "shop/__init__.py": "",
    **each("shop/@name@.py", "LIMIT = @n@\n"),
    **each(
        "native/@name@.c",
        """
        #include <Python.h>

        PyObject *@name@_length(PyObject *self, PyObject *value)
        {
            PyObject *error_type;
            char *encoded = PyUnicode_AsUTF8(value);
            return PyLong_FromSize_t(strlen(encoded));
        }
        """,
        NAMES[:10],
    ),
}

_WHEELS = {
    "requirements.txt": repeated("shop-@name@>=1.0\n@name@-client\n"),
    **{
        path: content
        for name in NAMES
        for path, content in (
            _wheel(f"shop-{name}", "1.2.0", [f"{name}-schema>=2", "wire-format>=3.0"])
            | _wheel(f"{name}-client", "0.9.3", [f"shop-{name}"])
            | _wheel(f"{name}-schema", "2.0.1")
        ).items()
    },
    **_wheel("wire-format", "2.9.0"),
    **_wheel("wire-format", "3.1.0"),
}

_LOCAL = NAMES[:9]
_MONOREPO = {
    "requirements.txt": repeated("./libs/@name@\n", _LOCAL),
    **each("libs/@name@/pyproject.toml", _PYPROJECT, _LOCAL),
    **each("libs/@name@/src/shop_@name@/__init__.py", "", _LOCAL),
}

_GENERATOR = {
    **_MONOREPO,
    "requirements.txt": repeated("./libs/@name@\n", _LOCAL[:4]),
    "libs/addresses/setup.py": text("""
        from setuptools import setup
        from setuptools.command.build_py import build_py

        class BuildWithStubs(build_py):
            def run(self):
                super().run()
                from stubforge import generate

                generate(self.build_lib)

        setup(cmdclass={"build_py": BuildWithStubs})
        """),
    **each("libs/addresses/src/shop_addresses/@name@.py", "LIMIT = @n@\n"),
    **each("libs/alerts/src/shop_alerts/@name@.py", "LIMIT = @n@\n"),
}

CASES = (
    Case(
        "compiler",
        edited(_EXTENSION, "native/coupons.c", "strlen(encoded)", "value->ob_size"),
        f"{_INSTALL} -v .",
        "has no member named \u2018ob_size\u2019",
    ),
    Case(
        "conflict",
        _WHEELS | _wheel("shop-ledgers", "1.2.0", ["wire-format<3"]),
        f"{_INSTALL} -v --find-links wheels -r requirements.txt",
        "shop-ledgers 1.2.0 depends on wire-format<3",
    ),
    Case(
        "missing-version",
        _WHEELS
        | _wheel("taxes-schema", "2.0.1", ["rate-tables>=5"])
        | _wheel("rate-tables", "4.8"),
        f"{_INSTALL} -v --find-links wheels -r requirements.txt",
        "satisfies the requirement rate-tables>=5",
    ),
    Case(
        "build-requirement",
        _GENERATOR,
        f"{_INSTALL} -v -r requirements.txt",
        "No module named 'stubforge'",
    ),
    Case(
        "metadata",
        edited(_MONOREPO, "libs/coupons/pyproject.toml", "[]", '["wire-format=3.1"]'),
        f"{_INSTALL} -v -r requirements.txt",
        "`project.dependencies[0]` must be pep508",
    ),
)
