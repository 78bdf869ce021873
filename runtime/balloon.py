"""Tells the host what a microVM's balloon can take, and when it has."""

import asyncio
import os
from glob import glob

from agent_sandbox._protocol.messages import MIB, AwaitBalloon, CheckMemory, Done, MemoryStatus
from agent_sandbox._protocol.stream import Stream

_PAGE = os.sysconf("SC_PAGE_SIZE")
_POLL_SECONDS = 0.1
_MAX_POLLS_WITHOUT_GROWTH = 20
# Near its reserve the kernel would drop its cache of files, which the next call needs.
_TIMES_THE_RESERVE = 3
# Each free block becomes a mapping in the VMM, which can have only so many.
_MAX_FREE_BLOCKS = 10_000


async def check(stream: Stream, request: CheckMemory) -> None:
    kibibytes = _counters("/proc/meminfo")
    free = kibibytes["MemFree:"] + _pages_held_by_processors() * _PAGE // 1024
    spare = 0
    if glob("/sys/bus/virtio/drivers/virtio_balloon/virtio*") and _free_blocks() < _MAX_FREE_BLOCKS:
        with open("/proc/sys/vm/min_free_kbytes") as reserve:
            spare = max(free - _TIMES_THE_RESERVE * int(reserve.read()), 0)
    used = kibibytes["MemTotal:"] - free
    stream.write_reply(request, MemoryStatus(used_mb=used // 1024, spare_mb=spare // 1024))


async def wait(stream: Stream, request: AwaitBalloon) -> None:
    largest = 0
    polls_without_growth = 0
    while largest < request.size_mb and polls_without_growth < _MAX_POLLS_WITHOUT_GROWTH:
        await asyncio.sleep(_POLL_SECONDS)
        size = _balloon_mb()
        polls_without_growth = 0 if size > largest else polls_without_growth + 1
        largest = max(size, largest)
    stream.write_reply(request, Done())


def _balloon_mb() -> int:
    events = _counters("/proc/vmstat")
    pages = events.get("balloon_inflate", 0) - events.get("balloon_deflate", 0)
    return pages * _PAGE // MIB


def _pages_held_by_processors() -> int:
    """Each keeps a list of pages that were just freed, which `MemFree` leaves out."""
    with open("/proc/zoneinfo") as lines:
        return sum(int(line.split()[1]) for line in lines if line.lstrip().startswith("count:"))


def _free_blocks() -> int:
    with open("/proc/buddyinfo") as zones:
        return sum(int(count) for zone in zones for count in zone.split()[4:])


def _counters(path: str) -> dict[str, int]:
    with open(path) as lines:
        return {name: int(value) for name, value, *_ in map(str.split, lines)}
