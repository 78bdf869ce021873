"""A shop's SQLite database of 200,000 orders, its two tools, and what the orders recipes share."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

ROWS = 200_000
QUESTION = "Which customer's March orders have the highest median amount? Give them a 10% discount."

# These are what the scripted models write.
MARCH = "select customer, cents from orders where month = 3"
CODE = f"""\
import collections, statistics
amounts = collections.defaultdict(list)
for customer, cents in query_db("{MARCH}"):
    amounts[customer].append(cents)
best = max(amounts, key=lambda customer: statistics.median(amounts[customer]))
print("Customer", best, give_discount(best, 10))"""
MEDIAN_IN_SQL = """\
select customer from (
  select customer, cents, count(*) over (partition by customer) as n,
    row_number() over (partition by customer order by cents) as place
  from orders where month = 3)
where place in ((n + 1) / 2, (n + 2) / 2) group by customer order by avg(cents) desc limit 1"""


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


def ask_a_person(prompt: str) -> str:
    try:
        return input(prompt)
    except EOFError:
        return "no"


def scripts_without_code(shop: Shop) -> dict[str, list]:
    """The same job as ordinary tool calls, in two ways.

    One fetches the rows that the code fetches, and is granted that a model would find the answer in
    them. The other has SQLite work out the medians, which is the best that ordinary calls can do.
    """
    [(best,)] = shop.query_db(MEDIAN_IN_SQL)
    discount = ("give_discount", {"customer": best, "percent": 10})
    return {
        "calls that fetch March's rows": [("query_db", {"sql": MARCH}), discount],
        "calls that find the median in SQL": [("query_db", {"sql": MEDIAN_IN_SQL}), discount],
    }
