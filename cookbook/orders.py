"""A shop's SQLite database of 200,000 orders, and the two tools that the orders recipes share."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

ROWS = 200_000
QUESTION = "Which customer's March orders have the highest median amount? Give them a 10% discount."


class Shop:
    def __init__(self, path: Path) -> None:
        self._path = path
        numbers = random.Random(0)
        orders = (
            (numbers.randrange(500), numbers.randint(1, 12), numbers.randrange(100, 50_000))
            for _ in range(ROWS)
        )
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("create table orders (customer integer, month integer, cents integer)")
            database.execute("create table discounts (customer integer, percent integer)")
            database.executemany("insert into orders values (?, ?, ?)", orders)

    def query_db(self, sql: str) -> list[tuple]:
        """Run a read-only SQLite query, and return its rows.

        The tables are orders(customer, month, cents) and discounts(customer, percent).
        """
        with closing(sqlite3.connect(self._path)) as database:
            # A read-only connection would still let ATTACH and VACUUM INTO reach other files.
            database.set_authorizer(_only_reading)
            return database.execute(sql).fetchall()

    def give_discount(self, customer: int, percent: int) -> str:
        """Give a customer a discount on their next order."""
        with closing(sqlite3.connect(self._path)) as database, database:
            database.execute("insert into discounts values (?, ?)", (customer, percent))
        return "given"


def _only_reading(action: int, *_: object) -> int:
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    return sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY
