"""What a model reads and sees of a call."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from agent_sandbox._agents import model_images
from agent_sandbox._config.arguments import of_type
from agent_sandbox._policy import MIB
from agent_sandbox._rendering.counting import MIN_BUDGET, Model, check_budget, check_model
from agent_sandbox._result import Display, ErrorInfo, Result

# Rendering up to this many characters takes less time than handing it to a thread does.
_MAX_INLINE_CHARACTERS = 2000
_NO_IMAGES = "Images are not shown to you. Print what you need to know."


@dataclass(frozen=True)
class Reply:
    """What goes back to the model. `failed` is for a call that was not carried out at all."""

    text: str
    result: Result
    images: Sequence[Display] = ()
    failed: bool = False


def failure(name: str, text: str, path: tuple[str, ...] = ()) -> Reply:
    error = ErrorInfo(name=name, message=text)
    return Reply(text, Result(status="error", error=error, exit_code=None, scope=path), failed=True)


class Presenter:
    """Turns a Result into a Reply, on the caller's side of the bridge."""

    def __init__(self, max_tokens: int, model: Model, images: bool) -> None:
        check_budget(max_tokens)
        check_model(model)
        self.max_tokens = max_tokens
        self.model = model
        self._images = of_type("images", images, bool)
        self._has_vocabulary = False

    def present(self, result: Result, *, images: bool = True, parts: int = 1) -> Reply:
        """`parts` is how many replies share the budget."""
        sends_images = images and self._images
        shown = model_images.showable(result.displays) if sends_images else []
        total = sum(display.mime.startswith("image/") for display in result.displays)
        annotated = result
        if total > len(shown):
            note = _left_out_note(total - len(shown), total) if sends_images else _NO_IMAGES
            annotated = result.model_copy(update={"notes": [*result.notes, note]})
        budget = max(self.max_tokens // parts, MIN_BUDGET)
        text = annotated.render(budget, model=self.model)
        self._has_vocabulary = not callable(self.model)
        failed = result.status == "denied" or not result.sandbox_id
        return Reply(text, result, shown, failed)

    async def apresent(self, result: Result, *, images: bool = True, parts: int = 1) -> Reply:
        is_small = len(result.text) < _MAX_INLINE_CHARACTERS and not result.displays
        if self._has_vocabulary and is_small:
            return self.present(result, images=images, parts=parts)
        return await asyncio.to_thread(self.present, result, images=images, parts=parts)


def _left_out_note(left_out: int, total: int) -> str:
    return (
        f"{left_out} of {total} images cannot be shown to you. A call shows up to "
        f"{model_images.MAX_IMAGES}, as PNG or JPEG of up to "
        f"{model_images.MAX_IMAGE_BYTES // MIB} MiB."
    )
