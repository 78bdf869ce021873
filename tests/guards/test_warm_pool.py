import time

import pytest

from agent_sandbox import Image, Policy, Pool
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.idle_freeze import FREEZE_AFTER_SECONDS
from agent_sandbox._protocol.messages import Configure

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}


@pytest.mark.slow
def test_a_warm_guest_is_not_given_out_again_while_it_lives():
    with Pool(warm=1) as pool:
        pool.prewarm(**SMALL)
        (first := pool.acquire(**SMALL)).files.write("mine", "")
        assert pool.acquire(**SMALL).files.list() == []
        assert first.files.list() == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limits", "arguments", "command", "printed"),
    [
        ({}, {}, "ulimit -Hu", str(Policy().max_processes)),
        ({"max_processes": 20}, {}, "ulimit -Hu", "20"),
        ({"max_processes": 1000}, {}, "ulimit -Hu", "1000"),
        ({"allow_programs": ["ls"]}, {}, "cat; echo $?", "127"),
        ({}, {"env": {"WHO": "me"}}, "echo $WHO", "me"),
        ({}, {"inputs": {"a": b"given"}}, "cat /inputs/a", "given"),
    ],
)
def test_a_warm_guest_has_its_sandboxs_settings_and_not_the_defaults(
    limits, arguments, command, printed
):
    policy = Policy(memory_mb=256, **limits)
    with Pool(warm=1) as pool:
        pool.prewarm(**SMALL)
        time.sleep(1.5 * FREEZE_AFTER_SECONDS)  # It is then asked whether it is idle.
        sandbox = pool.acquire(**SMALL | {"policy": policy}, **arguments)
        assert sandbox.exec(command).stdout.strip() == printed
        limit = sandbox.run_code("import resource; resource.getrlimit(resource.RLIMIT_NPROC)")
        assert limit.value == str((policy.max_processes,) * 2)


@pytest.mark.slow
@pytest.mark.only_on("gvisor", "firecracker")
@pytest.mark.contract
def test_warm_guests_with_the_defaults_are_fresh_and_only_a_microvm_is_configured_again(
    small, backend, monkeypatch
):
    async def note_and_ask(guest, request, **options):
        requests.append((guest, type(request)))
        return await ask(guest, request, **options)

    ask = Guest.ask
    requests = []
    monkeypatch.setattr(Guest, "ask", note_and_ask)
    with Pool(warm=2) as pool:
        pool.prewarm(**small)
        sandboxes = [pool.acquire(**small) for _ in range(2)]
        for sandbox in sandboxes:
            first = sandbox.run_code("print('_' in dir()); 1 / 0")
            assert first.stdout == "False\n"
            assert "<cell 1>" in first.error.traceback
            count = requests.count((sandbox._session.running_guest, Configure))
            assert count == (2 if backend == "firecracker" else 1)
        draws = {each.run_code("import random; random.random()").value for each in sandboxes}
        assert len(draws) == 2
