"""Drives the cluster of scripts/kubernetes-cluster, as its administrator and on its node."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from agent_sandbox._backends.kubernetes.images import tag_of, write_image

NAMESPACE = "agent-microvm"
REPOSITORY = "localhost/sandbox"
_NODE_SHELL = ("192.0.2.2", 2222)
_DROP_POD_TRAFFIC = "preference 10 from 203.0.113.0/24 blackhole"
_COMMAND = Path(sys.executable).with_name("agent-sandbox")


class KubernetesCluster:
    def __init__(self):
        assert "TEST_CLUSTER" in os.environ, "Run this by scripts/kubernetes-cluster."
        self._folder = Path(os.environ["TEST_CLUSTER"])
        self.admin_kubeconfig = self._folder / "kubeconfig"
        self._pushed = set(self.on_node("ctr --namespace k8s.io images list --quiet").split())

    def kubectl(self, *arguments, stdin=None, namespace=NAMESPACE):
        argv = ["kubectl", "--kubeconfig", self.admin_kubeconfig, "-n", namespace, *arguments]
        done = subprocess.run(argv, input=stdin, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, objects)))

    def apply_manifests(self, *options):
        argv = [_COMMAND, "kubernetes", "manifests", "--service-account=default:app", *options]
        self.kubectl("apply", "-f", "-", stdin=subprocess.check_output(argv, text=True))

    def kubeconfig_for(self, account):
        """Makes a service account, and returns a kubeconfig that has only its token."""
        body = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}}
        self.kubectl("apply", "-f", "-", stdin=json.dumps(body), namespace="default")
        token = self.kubectl("create", "token", account, "--duration=3h", namespace="default")
        settings = json.loads(self.kubectl("config", "view", "--raw", "--output=json"))
        settings["users"][0]["user"] = {"token": token.strip()}
        path = self._folder / f"kubeconfig-{account}"
        path.write_text(json.dumps(settings))
        return path

    def push(self, image):
        """The node has no registry, so the archive goes straight to its containerd."""
        reference = f"{REPOSITORY}:{tag_of(image)}"
        if reference not in self._pushed:
            archive = self._folder / "shared" / f"{tag_of(image)}.tar"
            write_image(image, reference, archive)
            self.on_node(f"ctr --namespace k8s.io images import {archive}")
            archive.unlink()
            self._pushed.add(reference)
        return reference

    def on_node(self, command):
        with socket.create_connection(_NODE_SHELL, timeout=900) as shell:
            shell.sendall(f"({command}) 2>&1 </dev/null; echo $?; exit\n".encode())
            *lines, status = shell.makefile().read().splitlines()
        assert status == "0", "\n".join(lines)
        return "\n".join(lines)

    def pids_on_node(self, pod):
        """The processes in the pod's cgroup, whichever runtime it has."""
        cgroup = f"/sys/fs/cgroup/kubepods/burstable/pod{pod['metadata']['uid']}"
        return self.on_node(f"cat {cgroup}/*/cgroup.procs 2>/dev/null; true").split()

    @contextmanager
    def api_server_down(self):
        hold = self._folder / "hold"
        hold.touch()
        os.kill(int((self._folder / "api-server.pid").read_text()), signal.SIGKILL)
        try:
            yield
        finally:
            hold.unlink()
            self._wait_for_api_server()

    @contextmanager
    def network_policies_ignored(self):
        self.on_node(f"ip rule delete {_DROP_POD_TRAFFIC}")
        try:
            yield
        finally:
            self.on_node(f"ip rule add {_DROP_POD_TRAFFIC}")

    @contextmanager
    def node_cut_off(self):
        """No packet gets through, and no connection is told so."""
        route = ["blackhole", f"{_NODE_SHELL[0]}/32"]
        subprocess.run(["ip", "route", "add", *route], check=True)
        try:
            yield
        finally:
            subprocess.run(["ip", "route", "delete", *route], check=True)

    def _wait_for_api_server(self):
        argv = ["kubectl", "--kubeconfig", self.admin_kubeconfig, "get", "--raw", "/readyz"]
        deadline = time.monotonic() + 120
        while subprocess.run(argv, capture_output=True).returncode:
            assert time.monotonic() < deadline, "the API server did not come back"
            time.sleep(0.5)
