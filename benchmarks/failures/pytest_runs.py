"""Failing runs of pytest."""

from case import NAMES, Case, each, repeated, text

# These 256 tests pass, and each module warns.
_SUITE = {
    "pytest.ini": "[pytest]\npythonpath = .\n",
    "shop/__init__.py": "",
    **each(
        "shop/@name@.py",
        """
        import logging
        import warnings

        log = logging.getLogger(__name__)

        def parse(value):
            warnings.warn(
                "@name@.parse() is deprecated and will raise an error in 3.0; use @name@.load()",
                DeprecationWarning,
                stacklevel=2,
            )
            return load(value)

        def load(value):
            if not value.strip().isdigit():
                log.error("rejected @name@ id %r", value)
                raise ValueError(value)
            return int(value)
        """,
    ),
    **each(
        "tests/test_@name@.py",
        """
        import pytest
        from shop import @name@

        @pytest.mark.parametrize("value", ["1", "42", " 7 ", "0010"])
        def test_loads_an_id(value):
            assert @name@.load(value) == int(value)

        @pytest.mark.parametrize("value", ["", "-1", "NaN"])
        def test_invalid_id_raises_error(value):
            with pytest.raises(ValueError):
                @name@.load(value)

        def test_old_parser():
            assert @name@.parse("@n@") == @n@
        """,
    ),
}

_ROUNDING = {
    "shop/money.py": text("""
        from decimal import ROUND_DOWN, Decimal

        def gross(net, rate):
            return (net * (1 + rate)).quantize(Decimal("0.01"), ROUND_DOWN)
        """),
    "tests/test_money.py": text("""
        from decimal import Decimal
        from shop.money import gross

        def test_gross_price_is_rounded_to_the_nearest_cent():
            price = gross(Decimal("9.99"), Decimal("0.08"))
            assert price == Decimal("10.79")
        """),
}

_MIGRATIONS = {
    **each(
        "migrations/@name@.sql",
        "CREATE TABLE @name@ (id INTEGER PRIMARY KEY, created_at TEXT, last_error TEXT);\n",
    ),
    "migrations/orders_timestamps.sql": "ALTER TABLE orders ADD COLUMN created_at TEXT;\n",
    "shop/database.py": text("""
        import logging
        import sqlite3
        from pathlib import Path

        log = logging.getLogger(__name__)

        def connect():
            connection = sqlite3.connect(":memory:")
            for path in sorted(Path("migrations").glob("*.sql")):
                log.info("applying %s", path)
                connection.executescript(path.read_text())
            return connection
        """),
    "tests/conftest.py": text("""
        import pytest
        from shop.database import connect

        @pytest.fixture(scope="module")
        def database():
            return connect()
        """),
    "tests/test_storage.py": repeated(
        """
        def test_@name@_table_starts_empty(database):
            assert database.execute("SELECT count(*) FROM @name@").fetchone() == (0,)
        """,
        NAMES[:14],
    ),
}

_HANDLER = {
    "shop/api.py": text("""
        import logging

        log = logging.getLogger("shop.api")
        RATES = {"EUR": 1.0, "USD": 0.92, "GBP": 1.17}

        def convert(order):
            return order["amount"] * RATES[order["currency"]]

        def post(order):
            log.debug("POST /orders %s", order)
            try:
                total = convert(order)
            except Exception:
                log.exception("unhandled exception in POST /orders")
                return 500
            log.info("stored order %d total=%.2f errors=0", order["id"], total)
            return 201
        """),
    "tests/test_import.py": text("""
        from shop import api

        def orders():
            for number in range(120):
                currency = "CHF" if number == 47 else ("EUR", "USD", "GBP")[number % 3]
                yield {"id": 9000 + number, "amount": 5 + number * 7 % 90, "currency": currency}

        def test_every_order_is_accepted():
            accepted = sum(api.post(order) == 201 for order in orders())
            assert accepted == 120
        """),
}

_CIRCLE = {
    "shop/checkout.py": "from shop.stock import reserve\n\nclass Checkout:\n    pass\n",
    "shop/stock.py": "from shop.checkout import Checkout\n\ndef reserve(item):\n    pass\n",
    "tests/test_checkout.py": text("""
        from shop.checkout import Checkout

        def test_checkout_starts():
            assert Checkout()
        """),
}

_SETTINGS = {
    "settings/staging.toml": repeated("[@name@]\nretries = @n@\n", NAMES[:9])
    + "[mail]\nsender = shop\n",
    "shop/settings.py": text("""
        import tomllib

        class StartupError(Exception):
            pass

        def read(stage):
            try:
                with open(f"settings/{stage}.toml", "rb") as file:
                    return tomllib.load(file)
            except Exception as error:
                raise StartupError("the application could not start") from error
        """),
    "tests/test_settings.py": text("""
        from shop import settings

        def test_staging_has_a_sender():
            assert settings.read("staging")["mail"]["sender"]
        """),
}

_CHILD = {
    "shop/cli.py": text("""
        import argparse

        parser = argparse.ArgumentParser("shop")
        parser.add_argument("action", choices=["export", "import"])
        parser.add_argument("--output-format", default="csv")
        parser.parse_args()
        """),
    "tests/test_cli.py": text("""
        import subprocess
        import sys

        def test_export_as_json():
            command = [sys.executable, "-m", "shop.cli", "export", "--format", "json"]
            subprocess.run(command, check=True)
        """),
}

CASES = (
    Case(
        "assertion",
        _SUITE | _ROUNDING,
        "python -m pytest -v",
        "assert Decimal('10.78') == Decimal('10.79')",
    ),
    Case(
        "captured-log",
        _SUITE | _HANDLER,
        "python -m pytest --log-level=DEBUG",
        "KeyError: 'CHF'",
    ),
    Case(
        "fixture",
        _SUITE | _MIGRATIONS,
        "python -m pytest --log-level=INFO",
        "duplicate column name: created_at",
    ),
    Case(
        "collection",
        _SUITE | _CIRCLE,
        "python -m pytest -v --continue-on-collection-errors",
        "cannot import name 'Checkout' from partially initialized module",
    ),
    Case(
        "child-process",
        _SUITE | _CHILD,
        "python -m pytest -rA",
        "unrecognized arguments: --format json",
    ),
    Case(
        "chained-exception",
        _SUITE | _SETTINGS,
        "python -m pytest --showlocals --durations=25",
        "Invalid value (at line 20, column 10)",
    ),
)
