"""Tables of misbehaviour."""

import pytest


def cases(names, everywhere, on_gvisor):
    """Each case costs a start, so those that differ only in what the host parses run on gVisor."""
    marked = [(everywhere, ()), (on_gvisor, pytest.mark.only_on("gvisor"))]
    rows = [
        pytest.param(*row, id=name, marks=marks)
        for table, marks in marked
        for name, row in table.items()
    ]
    return pytest.mark.parametrize(names, rows)
