name: Pinned releases
description: >-
  Make .venv, download the releases that users get, and name them in the environment.
  The tests download nothing themselves.

inputs:
  firecracker:
    description: Also Firecracker and its kernel.
    default: "false"

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        scripts/setup dev
        echo "$PWD/.venv/bin" >>"$GITHUB_PATH"
        .venv/bin/python - >>"$GITHUB_ENV" <<'END'
        from agent_sandbox._backends.gvisor.binary import find_runsc

        print(f"AGENT_SANDBOX_RUNSC={find_runsc().path}")
        END
    - if: inputs.firecracker == 'true'
      shell: bash
      run: |
        .venv/bin/python - >>"$GITHUB_ENV" <<'END'
        from agent_sandbox._backends.firecracker.binary import find_binaries
        from agent_sandbox._backends.firecracker.kernel import _from_upstream

        print(f"AGENT_SANDBOX_FIRECRACKER={find_binaries().firecracker}")
        print(f"AGENT_SANDBOX_KERNEL={_from_upstream().files['vmlinux']}")
        END
