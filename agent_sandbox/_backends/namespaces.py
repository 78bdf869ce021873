"""Whether this user can have namespaces and, if not, the true cause and its narrowest remedy."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._provision.tools import system_tool

_PROC = Path("/proc")
_OWN_PROGRAMS = Path("/usr/local/libexec/agent-sandbox")
_APPARMOR_SYSCTL = "kernel.apparmor_restrict_unprivileged_userns"
# For each sysctl that turns user namespaces off at 0: a value that allows them, and what to say.
_SWITCHES = {
    "user.max_user_namespaces": ("15000", "they are turned off"),
    "kernel.unprivileged_userns_clone": ("1", "they are off for ordinary users"),
}
_CONTAINER_DOCS = "docs/hosts.md#in-a-container"


def unshare() -> Path:
    """The program that makes our namespaces. Call it once `user_namespace_problem` finds none."""
    return own_unshare() or system_tool("unshare") or Path("unshare")


def own_unshare() -> Path | None:
    """This user's copy of `unshare`, which AppArmor lets make namespaces, if there is one."""
    path = _own_unshare_path()
    return path if os.access(path, os.X_OK) else None


def user_namespace_problem() -> str | None:
    """Return why this user cannot have a user namespace, and the remedy, or None if it can."""
    if system_tool("unshare") is None:
        return "`unshare` is missing. Install util-linux."
    error = _try_namespaces()
    return None if error is None else f"it needs user namespaces, and {_explain(error)}"


def masked_proc_problem() -> str | None:
    """Return why a user namespace cannot mount a /proc of its own, and the remedy, or None."""
    mount_points = (line.split()[4] for line in _read("self/mountinfo").splitlines())
    # Linux refuses a new /proc that would uncover something. It ignores this one empty folder.
    covered = [p for p in mount_points if p.startswith("/proc/") and not p.endswith("binfmt_misc")]
    if not covered or _try_namespaces("--pid", "--fork", "--mount-proc") is None:
        return None
    remedy = _container_remedy("systempaths=unconfined")
    if not host.is_in_container():
        remedy = "In a systemd unit, turn off ProtectKernelTunables and the like, which do that."
    return (
        f"it needs a /proc of its own, and Linux refuses one because parts of /proc are masked, "
        f"such as {covered[0]}. {remedy}"
    )


def _try_namespaces(*options: str) -> str | None:
    """Return what `unshare` said if it failed."""
    # The kernel reports too many namespaces as "no space left on device", which `run_tool` would
    # take for a full disk. The empty environment keeps the message in English.
    argv: list[str | Path] = [unshare(), "--map-root-user", "--mount", *options, "/bin/true"]
    probe = subprocess.run(argv, capture_output=True, env={})
    if probe.returncode == 0:
        return None
    return probe.stderr.decode(errors="replace").strip() or f"exit code {probe.returncode}"


def _explain(error: str) -> str:
    """A container shows its host's sysctls, so AppArmor's is blamed only after its own limits."""
    in_container = host.is_in_container()
    for name, (allowing, why) in _SWITCHES.items():
        if _sysctl(name) == "0":
            where = "On the container's host, run" if in_container else "Run"
            file = f"/etc/sysctl.d/99-{name}.conf"
            command = f"echo {name}={allowing} | sudo tee {file} && sudo sysctl -p {file}"
            return f"{why}. {where} `{command}`."
    # A filter refuses the system call itself. Ubuntu's AppArmor fails a later step.
    has_filter = "Seccomp:\t2" in _read("self/status")
    is_filtered = has_filter and "unshare failed: Operation not permitted" in error
    if in_container:
        return _explain_in_container(error, is_filtered)
    if is_filtered:
        return (
            "a seccomp filter on this process blocks them. In a systemd unit, remove "
            "RestrictNamespaces, and allow @mount in any SystemCallFilter."
        )
    if profile := _enforced_profile():
        return f"the AppArmor profile {profile} blocks them. Allow `userns` and `mount` in it."
    if _sysctl(_APPARMOR_SYSCTL) == "1":
        return f"AppArmor blocks them. To allow them to this user, run `{_allow_this_user()}`."
    return f"they are blocked ({error}). Run it outside any chroot or other sandbox."


def _explain_in_container(error: str, is_filtered: bool) -> str:
    """The remedy covers every obstacle that can be seen, so that one restart is enough."""
    profile = _enforced_profile()
    host_is_restricted = _sysctl(_APPARMOR_SYSCTL) == "1"
    if is_filtered:
        cause = "the container's seccomp profile blocks them"
    elif profile:
        cause = f"the AppArmor profile {profile} blocks them"
    elif host_is_restricted:
        cause = "the host's AppArmor blocks them"
    else:
        return f"they are blocked ({error}). See {_CONTAINER_DOCS}."
    options = ["seccomp=docker/seccomp.json"] if is_filtered else []
    if host_is_restricted:
        # There an unconfined container gets no namespaces either.
        name = "agent-sandbox-container"
        remedy = _container_remedy(*options, f"apparmor={name}")
        return f"{cause}. On its host, run `{_add_profile(name, name)}`. {remedy}"
    if profile:
        options.append("apparmor=unconfined")
    return f"{cause}. {_container_remedy(*options)}"


def _container_remedy(*security_options: str) -> str:
    options = " ".join(f"--security-opt {option}" for option in security_options)
    return f"Start the container with `{options}`, as in {_CONTAINER_DOCS}."


def _allow_this_user() -> str:
    """A profile for the system's `unshare`, or for runsc, would give namespaces to every user.

    So it names a copy that only this user can run. What that copy starts inherits the profile.
    """
    uid = os.geteuid()
    program = _own_unshare_path()
    name = f"agent-sandbox-{uid}"
    copy = f"sudo install -D -o {uid} -m 500 {system_tool('unshare')} {program}"
    return f"{copy} && {_add_profile(name, f'{name} {program}')}"


def _add_profile(file_name: str, header: str) -> str:
    """The commands that load a profile which allows user namespaces, now and at each boot."""
    profile = f"abi <abi/4.0>, profile {header} flags=(unconfined) {{ userns, }}"
    file = f"/etc/apparmor.d/{file_name}"
    return f"echo '{profile}' | sudo tee {file} && sudo apparmor_parser -r {file}"


def _enforced_profile() -> str | None:
    profile, _, mode = _read("self/attr/current").partition(" (")
    return profile if mode.startswith("enforce") else None


def _own_unshare_path() -> Path:
    return _OWN_PROGRAMS / f"unshare-{os.geteuid()}"


def _sysctl(name: str) -> str:
    return _read(f"sys/{name.replace('.', '/')}").strip()


def _read(name: str) -> str:
    """A file of /proc, which is empty on a kernel that lacks it."""
    with suppress(OSError):
        return (_PROC / name).read_text(errors="replace")
    return ""
