"""Failing runs of scripts that use pandas."""

import random

from case import NAMES, Case, edited, repeated, text


def _sales(day: int) -> str:
    numbers = random.Random(day)
    rows = (
        f"{day * 100 + row},2024-03-{day:02},{numbers.choice(NAMES)},"
        f"{numbers.randint(1, 9)},{numbers.uniform(1, 400):.2f}\n"
        for row in range(40)
    )
    return "order_id,date,category,quantity,price\n" + "".join(rows)


_DATA = {f"sales/2024-03-{day:02}.csv": _sales(day) for day in range(1, 32)}
_START = text("""
    import logging
    import sys
    from pathlib import Path

    import pandas as pd

    logging.basicConfig(level="INFO", format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    log = logging.getLogger("etl")
    paths = sorted(Path("sales").glob("*.csv"))
    """)


def _project(script: str, path: str = "", old: str = "", new: str = "") -> dict[str, str]:
    files = {**_DATA, "job.py": _START + text(script)}
    return edited(files, path, old, new) if path else files


_COLUMN = _project(
    """
    for path in paths:
        frame = pd.read_csv(path)
        print(f"--- {path} ---")
        print(frame.describe().round(2))
        print("revenue:", (frame["quantity"] * frame["price"]).sum().round(2))
    """,
    "sales/2024-03-26.csv",
    "price",
    "unit_price",
)

_DATES = _project(
    """
    failed = 0
    for path in paths:
        log.info("reading %s (on_error=continue)", path)
        try:
            frame = pd.read_csv(path)
            frame["date"] = pd.to_datetime(frame["date"], format="%Y-%m-%d")
        except Exception:
            log.exception("could not load a file")
            failed += 1
            continue
        if outliers := (frame["price"] > 380).sum():
            log.warning("%d prices are above the error threshold, and are kept", outliers)
        log.info("loaded %d rows, mean price %.2f, 0 errors", len(frame), frame["price"].mean())
    log.info("%d files loaded, %d failed", len(paths) - failed, failed)
    sys.exit(bool(failed))
    """,
    "sales/2024-03-13.csv",
    "1317,2024-03-13",
    "1317,13/03/2024",
)

_SKIPPED = _project(
    """
    frames = []
    for path in paths:
        log.info("reading %s", path)
        try:
            frame = pd.read_csv(path)
        except ValueError as error:
            log.warning("skipping %s: %s", path.name, error)
            continue
        log.info("checked %s: rows=%d nulls=0 parse_errors=0", path.name, len(frame))
        if repeats := frame.duplicated(["category", "quantity"]).sum():
            log.warning("%d rows of %s look like duplicates", repeats, path.name)
        frames.append(frame)
    sales = pd.concat(frames)
    print(sales.groupby("category")["price"].agg(["count", "mean", "sem"]).to_string())
    assert len(sales) == 40 * len(paths), "the totals do not reconcile"
    """,
    "sales/2024-03-19.csv",
    "1922,2024-03-19,",
    "1922,2024-03-19,gifts, ",
)

_MERGE = {
    **_project("""
        import traceback

        sales = pd.concat(map(pd.read_csv, paths), ignore_index=True)

        def by_day():
            return sales.groupby("date")["price"].describe().round(2)

        def by_category():
            return sales.groupby("category")["price"].agg(["mean", "std", "sem"]).add_suffix("_eur")

        def by_owner():
            owners = pd.read_csv("owners.csv")
            return sales.merge(owners, on="category", validate="m:1").groupby("owner").size()

        def largest_orders():
            return sales.nlargest(60, "price")

        status = 0
        for report in (by_day, by_category, by_owner, largest_orders):
            print(f"== {report.__name__} ==", flush=True)
            try:
                print(report().to_string(), flush=True)
            except Exception:
                traceback.print_exc()
                status = 1
        sys.exit(status)
        """),
    "owners.csv": "category,owner\n" + repeated("@name@,team-@n@\n") + "coupons,team-2\n",
}

_FEATURES = _project(
    """
    import warnings

    warnings.simplefilter("always")
    sales = pd.concat(map(pd.read_csv, paths), ignore_index=True)
    for lag in range(1, 71):
        sales[f"price_lag_{lag}"] = sales["price"].shift(lag)
        sales[f"forecast_error_{lag}"] = sales["price"] - sales[f"price_lag_{lag}"]
    try:
        sales["quantity"] = sales["quantity"].astype("int64")
        sales.to_csv("features.csv")
    except Exception as error:
        raise RuntimeError("the stage 'features' failed") from error
    """,
    "sales/2024-03-08.csv",
    "\n801,",
    "\n899,2024-03-08,coupons,,12.50\n801,",
)

CASES = (
    Case("missing-column", _COLUMN, "python job.py", "KeyError: 'price'"),
    Case("merge", _MERGE, "python job.py", "Merge keys are not unique in right dataset"),
    Case("logged-exception", _DATES, "python job.py", 'time data "13/03/2024" doesn'),
    Case("skipped-file", _SKIPPED, "python job.py", "Expected 5 fields in line 24, saw 6"),
    Case("wrapped-cast", _FEATURES, "python job.py", "Cannot convert non-finite values"),
)
