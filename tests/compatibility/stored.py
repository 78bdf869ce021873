"""Run as `stored.py FOLDER` by a release: writes a save, an audit log and a policy file there.

It must work with every release, so it uses only the first release's public names.
"""

import json
import sys
from pathlib import Path

from agent_sandbox import Allow, Deny, Image, Policy, Sandbox

FILES = {
    "/workspace/notes.txt": "kept é销".encode(),
    "/workspace/deep/er/every byte": bytes(range(256)) * 1000,
    "/workspace/empty": b"",
    "/outputs/report.csv": b"a,b\n1,2\n",
    "/tmp/scratch": b"temporary",
}
INPUTS = {"sales.csv": b"month,total\n1,10\n", "nested/more.bin": b"\0\xff"}
ENV = {"GREETING": "héllo world"}
LIMITS = {"memory_mb": 256, "disk_mb": 24, "max_processes": 40, "max_output_bytes": 4096}
SECRET_VARIABLE = {"EXAMPLE_API_KEY": "not-a-real-key"}
POLICY_FIELDS = {
    "timeout": 20.5,
    "cpus": 2,
    "memory_mb": 2048,
    "disk_mb": 100,
    "max_processes": 64,
    "max_output_bytes": 65536,
    "max_outputs_mb": 8,
    "max_lifetime": 600,
    "min_isolation": "userspace-kernel",
    "network": ["api.example.com", "*.example.org", "GET example.net/v1/", "db.internal:5432"],
    "private_hosts": ["db.internal"],
    "bandwidth_kbps": 800,
    "allow_install": ["scikit-learn"],
    "allow_programs": ["git", "/usr/bin/env"],
    "visible_inputs": ["*.csv"],
}
POLICY_SECRETS = """
[secrets.API_KEY]
env = "EXAMPLE_API_KEY"
hosts = ["GET api.example.com/v1/"]
header = "X-Api-Key"

[secrets.TOKEN]
value = "not-a-real-token"
hosts = ["api.example.com"]
"""


def write_save_and_log(folder):
    def gate(request):
        return Deny("not today") if request.code == "forbidden()" else Allow()

    options = {"inputs": INPUTS, "env": ENV, "gate": gate, "audit": folder / "audit.jsonl"}
    with Sandbox(Policy(**LIMITS), image=Image.minimal(), backend="gvisor", **options) as sandbox:
        for path, content in FILES.items():
            sandbox.files.write(path, content)
        assert sandbox.exec("echo 'echo ran' >tool; chmod +x tool; ln -s notes.txt link").ok
        assert sandbox.run_code("x = 21").ok
        assert sandbox.run_code("1 / 0").status == "error"
        assert sandbox.run_code("forbidden()").status == "denied"
        sandbox.save(folder / "sandbox.save")


def write_policy(folder):
    """No release writes TOML itself, so this writes the file and records how the release reads it."""
    lines = [f"{name} = {json.dumps(value)}" for name, value in POLICY_FIELDS.items()]
    (folder / "policy.toml").write_text("\n".join(["version = 1", *lines, POLICY_SECRETS]))
    policy = Policy.from_file(folder / "policy.toml")
    unset = Policy.model_fields.keys() - policy.model_fields_set
    assert not unset, f"the sample policy leaves out {unset}"
    (folder / "policy.json").write_text(policy.model_dump_json())


if __name__ == "__main__":
    write_save_and_log(Path(sys.argv[1]))
    write_policy(Path(sys.argv[1]))
