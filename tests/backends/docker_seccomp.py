"""A script that runs its arguments under docker/seccomp.json, which it loads as runc does."""

import ctypes
import errno
import json
import os
import sys
from pathlib import Path

ALLOW = 0x7FFF_0000
FAIL_WITH = 0x5_0000
IS_EQUAL = 4
NEWER_CALLS = 40


class Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("values", ctypes.c_uint64 * 2))


def action(name, error):
    return ALLOW if name == "SCMP_ACT_ALLOW" else FAIL_WITH | (error or errno.EPERM)


def load(profile):
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(action(profile["defaultAction"], None)))
    highest = 0
    for rule in profile["syscalls"]:
        wanted = action(rule["action"], rule.get("errnoRet"))
        tests = [(each["index"], IS_EQUAL, (each["value"], 0)) for each in rule.get("args", ())]
        comparisons = (len(tests), (Comparison * len(tests))(*tests))
        for name in rule["names"]:
            number = library.seccomp_syscall_resolve_name(name.encode())
            if number >= 0:  # This processor, or this libseccomp, may lack the call.
                assert library.seccomp_rule_add_array(context, wanted, number, *comparisons) == 0
                highest = max(highest, number)
    # To runc, a call that is newer than all that it could name does not exist.
    for number in range(highest + 1, highest + NEWER_CALLS):
        assert (
            library.seccomp_rule_add_array(context, FAIL_WITH | errno.ENOSYS, number, 0, None) == 0
        )
    assert library.seccomp_load(context) == 0


if __name__ == "__main__":
    load(json.loads((Path(__file__).parents[2] / "docker/seccomp.json").read_text()))
    os.execvp(sys.argv[1], sys.argv[1:])
