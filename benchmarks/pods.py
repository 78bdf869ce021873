"""Measure a claim from a warm pool, and a call, beside `kubectl exec` of `true`.

It needs kubectl, the AGENT_SANDBOX_KUBERNETES_* variables, Agent Sandbox, and a warm pool for the
minimal image with `memory_mb = 256`. It exits 1 if a ratio misses its target.
"""

import argparse
import json
import statistics
import subprocess
import time

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox._backends.kubernetes.pods import ClaimedPod
from agent_sandbox._backends.kubernetes.settings import Settings

TARGETS = {"a first result from a warm pool": 2.0, "a call": 0.1}
CALLS = 30
EXECS = 5


def kubectl(*arguments: str) -> str:
    namespace = Settings.from_environment().namespace
    return subprocess.check_output(["kubectl", "--namespace", namespace, *arguments], text=True)


def timed(work, *arguments) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def wait_until_quiet(settle_seconds: float) -> None:
    """Wait for the pool to replace the pod that was claimed, and for that one to preload."""
    for _ in range(600):
        pools = json.loads(kubectl("get", "sandboxwarmpools", "--output=json"))["items"]
        pods = json.loads(kubectl("get", "pods", "--output=json"))["items"]
        is_full = all(p["status"].get("readyReplicas") == p["spec"]["replicas"] for p in pools)
        if is_full and not any("deletionTimestamp" in pod["metadata"] for pod in pods):
            time.sleep(settle_seconds)
            return
        time.sleep(1)
    raise SystemExit("The warm pool did not fill.")


def one_round(settle_seconds: float) -> dict[str, float]:
    sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="kubernetes")

    def call() -> None:
        assert sandbox.run_code("6 * 7").value == "42"

    wait_until_quiet(settle_seconds)
    try:
        first = timed(call)
        pod = sandbox._session.running_guest.machine.pod
        if not isinstance(pod, ClaimedPod):
            raise SystemExit("No warm pool has pods of this kind.")
        wait_until_quiet(settle_seconds)
        baseline = ("exec", pod.name, "--container=link", "--", "true")
        execs = [timed(kubectl, *baseline) for _ in range(EXECS)]
        calls = [timed(call) for _ in range(CALLS)]
    finally:
        sandbox.close()
    return {
        "kubectl exec": statistics.median(execs),
        "a first result from a warm pool": first,
        "a call": statistics.median(calls),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--settle", type=float, default=10, metavar="SECONDS")
    arguments = parser.parse_args()
    one_round(arguments.settle)  # The first imports the client, and checks the permissions.
    rounds = [one_round(arguments.settle) for _ in range(arguments.rounds)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    baseline = medians["kubectl exec"]
    print(f"kubectl exec of true: {baseline * 1000:.0f} ms")
    for name, target in TARGETS.items():
        ratio = medians[name] / baseline
        print(f"{name}: {medians[name] * 1000:.0f} ms, {ratio:.2f} of that (target {target:g})")
    raise SystemExit(any(medians[name] / baseline > target for name, target in TARGETS.items()))


if __name__ == "__main__":
    main()
