import pytest

from agent_sandbox import ImageError
from agent_sandbox._cache.cache import DamagedEntryError
from agent_sandbox._templates.failures import BootFailed, with_retries


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (BootFailed("its VMM was killed", is_transient=True), 2),
        (BootFailed("the guest program refused"), 1),
        (DamagedEntryError("an image is damaged"), 3),
        (ImageError("it cannot be built"), 1),
    ],
)
async def test_only_a_passing_fault_is_tried_again_and_not_for_ever(error, attempts):
    made = []

    async def fail():
        made.append(error)
        raise error

    with pytest.raises(type(error)):
        await with_retries(fail)
    assert len(made) == attempts
