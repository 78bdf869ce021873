# Hosted runners have KVM on x86 Linux alone. Windows and arm Macs have no engine for Linux
# containers, so no guest starts there.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  AGENT_SANDBOX_CACHE_GB: inf # The downloaded programs are used from the cache.

jobs:
  debian:
    name: Debian 13 as root, every backend, real KVM
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    container:
      image: debian:13
      # The tests make namespaces and run Podman, whose storage cannot lie on an overlay.
      options: --privileged --init --volume /var/lib/containers
    steps:
      - name: Install Python and git
        run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git python3 python3-venv
          git config --global --add safe.directory '*'
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # Earlier releases are installed from the history.
          persist-credentials: false
      - name: Require KVM, so that Firecracker is not emulated
        run: grep -qwE 'vmx|svm' /proc/cpuinfo && test -w /dev/kvm
      - uses: ./.github/actions/pinned-releases
        with:
          firecracker: true
      - name: Lint
        run: |
          ruff check .
          ruff format --check .
          mypy --strict
          lint-imports
      # The tests of buckets install their S3 server with it.
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/test --all

  ubuntu:
    name: Ubuntu 24.04 without root, ${{ matrix.arch }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04, kvm: true }
          - { arch: aarch64, runner: ubuntu-24.04-arm, kvm: false }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/pinned-releases
        with:
          firecracker: ${{ matrix.kvm }}
      - name: Allow namespaces as the docs say, and prove gVisor
        run: |
          copy=/usr/local/libexec/agent-sandbox/unshare-$UID
          sudo install -D -o "$UID" -m 500 /usr/bin/unshare "$copy"
          echo "abi <abi/4.0>, profile agent-sandbox-$UID $copy flags=(unconfined) { userns, }" |
            sudo tee "/etc/apparmor.d/agent-sandbox-$UID"
          sudo apparmor_parser -r "/etc/apparmor.d/agent-sandbox-$UID"
          agent-sandbox doctor --full --backend gvisor
      - name: Prove Firecracker
        if: matrix.kvm
        run: |
          sudo chown "$UID" /dev/kvm
          agent-sandbox doctor --full --backend firecracker
      - name: Allow namespaces to the tests, which make their own
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test
      - if: matrix.kvm
        run: pytest -q --backend firecracker --guests-only -m contract

  desktop:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, engine: false }
          - { runner: macos-15-intel, engine: true }
          - { runner: windows-2025, engine: false }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install . hypothesis pytest pytest-asyncio pytest-timeout pytest-xdist
      - name: Run the tests that need no guest and no Linux
        run: pytest -q --noconftest tests/policy tests/protocol/test_codec.py tests/protocol/test_frames.py
      - name: Without an engine, the command line says so and does not crash
        run: |
          agent-sandbox --help
          status=0
          agent-sandbox doctor >report.txt 2>&1 || status=$?
          cat report.txt
          if [ "$status" = 0 ] || grep -q Traceback report.txt; then exit 1; fi
      - name: With an engine, prove the container backend
        if: matrix.engine
        run: |
          brew install colima docker
          colima start --cpu 2 --memory 4
          agent-sandbox doctor --full

  releases:
    name: Frameworks, ${{ matrix.mode }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        mode: [newest, oldest, gevent]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # The oldest releases have no wheels for the newest Pythons.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - uses: ./.github/actions/pinned-releases
      - run: scripts/test-releases ${{ matrix.mode }}
