from collections import defaultdict

import pytest

from agent_sandbox import BackendUnavailableError, Image, Policy, Pool
from agent_sandbox._backends.base import Machine
from agent_sandbox._client.guest import Guest
from agent_sandbox._protocol.messages import CheckIdle, Configure

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}


@pytest.fixture
def requests(monkeypatch):
    """The requests that each guest has answered, but for its calls."""
    answered = defaultdict(list)
    ask = Guest.ask

    async def ask_and_note(guest, request, **options):
        reply = await ask(guest, request, **options)
        answered[guest].append(request)
        return reply

    monkeypatch.setattr(Guest, "ask", ask_and_note)
    return answered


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
    limits, arguments, command, printed, requests, eventually
):
    policy = Policy(memory_mb=256, **limits)
    with Pool(warm=1) as pool:
        pool.prewarm(**SMALL)
        *_, sent = requests.values()  # The template's own boot may come first.
        eventually(lambda: CheckIdle() in sent)
        sandbox = pool.acquire(**SMALL | {"policy": policy}, **arguments)
        assert sandbox.exec(command).stdout.strip() == printed
        limit = sandbox.run_code("import resource; resource.getrlimit(resource.RLIMIT_NPROC)")
        assert limit.value == str((policy.max_processes,) * 2)


@pytest.mark.slow
@pytest.mark.only_on("gvisor", "firecracker")
@pytest.mark.contract
def test_only_a_microvm_is_sent_the_defaults_again(small, backend, requests):
    with Pool(warm=1) as pool:
        pool.prewarm(**small)
        sandbox = pool.acquire(**small)
        first = sandbox.run_code("print('_' in dir()); 1 / 0")
        assert first.stdout == "False\n"
        assert "<cell 1>" in first.error.traceback
        sent = requests[sandbox._session.running_guest]
        are_ahead = [request.is_ahead for request in sent if isinstance(request, Configure)]
        assert are_ahead == ([True, False] if backend == "firecracker" else [True])


@pytest.mark.slow
@pytest.mark.only_on("gvisor", "firecracker")
@pytest.mark.parametrize("limits", [{"allow_root": True}, {"max_processes": 1000}], ids=str)
def test_a_small_warm_guest_takes_a_high_limit(small, limits):
    arguments = small | {"policy": Policy(memory_mb=256, **limits)}
    with Pool(warm=1) as pool:
        pool.prewarm(**arguments)
        assert int(pool.acquire(**arguments).exec("ulimit -Hu").stdout) >= 1000


@pytest.mark.slow
def test_warm_guests_do_not_share_a_preloaded_generator():
    arguments = SMALL | {"image": Image([], preload=["random"])}
    with Pool(warm=2) as pool:
        pool.prewarm(**arguments)
        sandboxes = [pool.acquire(**arguments) for _ in range(2)]
        draws = {float(each.run_code("import random; random.random()").value) for each in sandboxes}
        assert len(draws) == 2


@pytest.mark.slow
def test_a_guest_that_refuses_the_defaults_is_closed_and_named(monkeypatch, running_guests):
    monkeypatch.setattr(Machine, "guest_process_limit", lambda *_: 1 << 70)
    before = set(running_guests())
    with Pool(warm=1) as pool:
        with pytest.raises(BackendUnavailableError, match="could not be set up"):
            pool.prewarm(**SMALL)
        assert set(running_guests()) <= before
