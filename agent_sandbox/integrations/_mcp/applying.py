"""The tool that brings a workspace's changes to the host, once the user has said yes to them."""

import asyncio
import shlex
import tempfile
from pathlib import Path

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.runs import new_id
from agent_sandbox._bridge import arun
from agent_sandbox._errors import host_files
from agent_sandbox._sandbox.changes import Changes
from agent_sandbox.integrations._mcp._compat import Form, InputRequired, Json, Request
from agent_sandbox.integrations._mcp.calls import NO_FIELDS
from agent_sandbox.integrations._question_text import question

DEFINITION: Json = {
    "name": "apply_changes",
    "description": "Ask the user to apply your changes in /workspace to their own folder, which "
    "is untouched until then. Call it when your work is done.",
    "inputSchema": NO_FIELDS,
}
_MAX_LISTED = 50


class Applying:
    def __init__(self) -> None:
        self._asked: dict[str, Changes] = {}
        self._patch: Path | None = None

    async def carry_out(self, context: CallContext, request: Request) -> str | InputRequired:
        """What is applied is what the user was shown, whatever the sandbox has done since."""
        changes = self._asked.pop(request.state or "", None)
        if changes is not None:
            return await _apply(changes, is_approved=request.answer is not None)
        changes = await (await arun(context.lend())).achanges()
        if not changes.files:
            return "There are no changes to apply."
        patch, held = await asyncio.to_thread(self._write_patch, changes)
        if not request.can_elicit:
            # Inside a repository's subfolder, git would otherwise skip every path in silence.
            command = f"git --git-dir=/dev/null apply {shlex.quote(patch)}"
            return (
                f"Nothing was applied, since this client cannot ask the user.{_held_note(held)} "
                f"Tell them to read the patch, and then to run this in their folder: {command}"
            )
        form = Form(_question(changes, patch), NO_FIELDS)
        if request.answers_by_retry:
            self._asked = {new_id(): changes}
            return InputRequired(form, next(iter(self._asked)))
        return await _apply(changes, is_approved=await request.elicit(form) is not None)

    def _write_patch(self, changes: Changes) -> tuple[str, list[str]]:
        """Each has a new name, so that none changes after the user has read it."""
        safe, held = changes._sorted_out()
        with host_files("write the patch"):
            if self._patch is not None:
                self._patch.unlink(missing_ok=True)
            with tempfile.NamedTemporaryFile(
                prefix="sandbox-", suffix=".patch", delete=False
            ) as file:
                self._patch = Path(file.name)
                file.write(changes._patch_of(safe))
        return file.name, held


async def _apply(changes: Changes, *, is_approved: bool) -> str:
    if not is_approved:
        return "The user did not approve. Nothing was applied."
    held = await changes.aapply()
    return f"Applied the changes to {len(changes.files) - len(held)} files.{_held_note(held)}"


def _held_note(held: list[str]) -> str:
    if not held:
        return ""
    return f" These could act on the host, and were held back: {held[:_MAX_LISTED]}."


def _question(changes: Changes, patch: str) -> str:
    # A name may hold a line break, and so pass for several.
    lines = [f"{change.kind} {change.path!r}" for change in changes.files[:_MAX_LISTED]]
    if len(changes.files) > _MAX_LISTED:
        lines.append(f"and {len(changes.files) - _MAX_LISTED} more")
    return question(f"Apply these changes to your folder? The patch is {patch}", "\n".join(lines))
