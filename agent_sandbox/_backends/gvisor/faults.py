"""The hosts on which an older build of gVisor is known to compute wrongly, with no error."""

from agent_sandbox._backends import host
from agent_sandbox._backends.gvisor.binary import RELEASE, Runsc

# The first releases with google/gvisor's commits 03fab9739 and f9c7e5106.
_MENDS_AMX = "20260427"
_MENDS_SVE = "20241021"


def known_fault(runsc: Runsc) -> str | None:
    """Return what this build can get wrong on this host, and the remedy, or None."""
    # Linux 6.15 began to reject the signal frames that gVisor built there, and 7.1 undid that.
    is_strict_linux = (6, 15) <= host.kernel_version() <= (7, 0)
    if "amx_tile" in host.cpu().get("flags", "").split() and is_strict_linux:
        mended_in, where = _MENDS_AMX, "Intel processors with AMX under Linux 6.15 to 7.0"
    elif "sve" in host.cpu().get("Features", "").split():
        mended_in, where = _MENDS_SVE, "ARM processors with SVE"
    else:
        return None
    if runsc.date is None:
        build = f"This gVisor does not say its release, and one before {mended_in}"
    elif runsc.is_before(mended_in):
        build = f"gVisor {runsc.version}"
    else:
        return None
    return (
        f"{build} can give wrong results on this host: it loses the contents of registers on "
        f"{where}. Install gVisor {RELEASE}, and set AGENT_SANDBOX_RUNSC to its `runsc`."
    )
