import pytest

from agent_sandbox import Image, Policy, Pool

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}


@pytest.mark.slow
def test_a_warm_guest_is_not_given_out_again_while_it_lives():
    with Pool(warm=1) as pool:
        pool.prewarm(**SMALL)
        (first := pool.acquire(**SMALL)).files.write("mine", "")
        assert pool.acquire(**SMALL).files.list() == []
        assert first.files.list() == ["mine"]
