"""Draws an audit log as a tree. Any text in it may come from a guest, so all of it is escaped."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from rich.text import Text

from agent_sandbox._audit.events import ENVELOPE, Event

_MAX_VALUE_CHARS = 100
# These values are so common that only --full shows them.
_USUAL_VALUES: list[tuple[str, object]] = [("exit_code", 0), ("secrets", [])]
_STYLES = {"denial": "bold red", "limit": "yellow", "torn": "yellow", "gate": "yellow"}
# For each kind of event: the fields that start its line, unnamed, and those that only --full shows.
_FIELDS = {
    "start": (("backend",), {"isolation", "packages", "policy", "env", "pid"}),
    "end": (("reason",), {"lost"}),
    "call": (("kind", "language", "code"), {"timeout"}),
    "result": (("status", "error", "problem"), {"output_chars", "state_lost", "files"}),
    "transfer": (("kind", "path"), {"count"}),
    "tool": (("tool",), {"call"}),
    "gate": (("decision", "kind", "tool", "code", "path", "reason"), {"language"}),
    "approval": (("kind", "tool", "code"), {"language"}),
    "denial": (("kind", "tool", "method", "host", "code", "path", "reason"), {"language"}),
    "request": (("method", "host", "path"), set()),
    "limit": (("limit", "value"), set()),
    "torn": ((), {"sha256"}),
}


@dataclass
class _Node:
    label: Text
    children: list["_Node"] = field(default_factory=list)
    groups: dict[Hashable, "_Node"] = field(default_factory=dict)
    code: list[str] = field(default_factory=list)
    sandbox: str | None = None
    """The sandbox that was most recently named under this node."""
    awaits_result: bool = False

    def group(self, key: Hashable, name: str, detail: str | None) -> "_Node":
        if key not in self.groups:
            label = Text.assemble((_escape(name), "bold"))
            if detail:
                label.append(f" {_escape(detail)}", "dim")
            self.groups[key] = _Node(label)
            self.children.append(self.groups[key])
        return self.groups[key]


class Tree:
    def __init__(self, *, full: bool) -> None:
        self._full = full
        self._root = _Node(Text())
        self._operations: dict[str | None, _Node] = {}

    def add(self, event: Event) -> None:
        kind = event["event"]
        operation = self._operations.get(event.get("operation"))
        if kind == "result" and operation and operation.awaits_result:
            style = "green" if event.get("status") == "ok" else "red"
            operation.label.append(" -> ", "dim").append(self._details(event), style)
            operation.awaits_result = False
            return
        if kind == "gate" and event.get("decision") != "ask" and not self._full:
            return  # The call or the denial that follows shows the decision.
        call = self._operations.get(str(event.get("call")))
        parent = operation or call or self._group_of(event)
        node = _Node(self._label(event, parent))
        parent.children.append(node)
        if self._full and "code" in event:
            node.code = str(event["code"]).split("\n")
        node.sandbox = event.get("sandbox")
        may_open = kind in ("call", "transfer", "tool") or kind not in _FIELDS
        if may_open and event.get("operation") and not operation:
            self._operations[event["operation"]] = node
            node.awaits_result = True

    def lines(self, *, ascii_only: bool) -> Iterator[Text]:
        for node in self._root.children:
            yield from _draw(node, "", "", "|+`-" if ascii_only else "│├└─")

    def _group_of(self, event: Event) -> _Node:
        """Return the node of the event's agent, or of its sandbox if it has no scope."""
        node = self._root
        sandbox = event.get("sandbox")
        for name, run in zip(event["scope"], event["runs"], strict=True):
            node = node.group((name, run), str(name), f"(run {run[:8]})" if run else None)
        if node is self._root:
            node = node.group(sandbox, "sandbox" if sandbox else "no sandbox", sandbox)
            node.sandbox = sandbox
        return node

    def _label(self, event: Event, parent: _Node) -> Text:
        kind = event["event"]
        sandbox = event.get("sandbox")
        style = "red" if event.get("lost") else _STYLES.get(kind, "cyan")
        time = _escape(event["time"][:19].replace("T", " "))
        label = Text.assemble((time, "dim"), " ", (_escape(kind[:_MAX_VALUE_CHARS]), style))
        details = self._details(event)
        if details:
            label.append(f" {details}")
        if sandbox and sandbox != parent.sandbox:
            label.append(f" (sandbox {_escape(sandbox)})", "dim")
            parent.sandbox = sandbox
        return label

    def _details(self, event: Event) -> str:
        leading, minor = _FIELDS.get(event["event"], ((), set()))
        hidden = {*ENVELOPE, *leading}
        hidden |= {"code"} if self._full else minor
        words = [
            self._value(name, event[name])
            for name in leading
            if name in event and not (self._full and name == "code")
        ]
        words += [
            f"{_escape(name)}={self._value(name, value)}"
            for name, value in event.items()
            if name not in hidden and (self._full or (name, value) not in _USUAL_VALUES)
        ]
        return " ".join(words)

    def _value(self, name: str, value: object) -> str:
        if name == "duration" and isinstance(value, float):
            return f"{value:.3f}s"
        if name == "files" and isinstance(value, list) and not self._full:
            value = ", ".join(str(f.get("path") if isinstance(f, dict) else f) for f in value)
        text = str(value)
        cut = "" if self._full or len(text) <= _MAX_VALUE_CHARS else f"... ({len(text)} characters)"
        text = _escape(text[:_MAX_VALUE_CHARS] if cut else text)
        return f"`{text}`{cut}" if name == "code" else text + cut


def _draw(node: _Node, branch: str, indent: str, strokes: str) -> Iterator[Text]:
    down, fork, last, across = tuple(strokes)
    line = Text.assemble((branch, "dim"), node.label)
    if node.awaits_result:
        line.append(" -> no result", "yellow")
    yield line
    for code in node.code:
        margin = f"{indent}{down if node.children else ' '} > "
        yield Text.assemble((margin, "dim"), _escape(code))
    for child in node.children:
        corner, below = (last, " ") if child is node.children[-1] else (fork, down)
        yield from _draw(child, f"{indent}{corner}{across} ", f"{indent}{below}  ", strokes)


def _escape(text: str) -> str:
    """Escape every unprintable character: control codes, bidi controls and line separators."""
    return text if text.isprintable() else "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]
