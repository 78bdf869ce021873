"""A large result is whole in memory, and small in a checkpointer."""

import copy
import inspect
import pickle

import pytest
from langchain.messages import ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver

from agent_sandbox import Display, ErrorInfo, Result
from agent_sandbox._agents.artifacts import artifact_for
from agent_sandbox.integrations.langchain import sandbox_tool

LIMIT = 64 * 1024


def stored(result):
    # This serializer refuses every class that LangGraph does not list as safe. Early ones cannot.
    strictness = {"allowed_msgpack_modules": None}
    can_refuse = strictness.keys() <= inspect.signature(JsonPlusSerializer).parameters.keys()
    serializer = JsonPlusSerializer(**(strictness if can_refuse else {}))
    message = ToolMessage("", tool_call_id="1", artifact=artifact_for(result))
    return Result.model_validate(serializer.loads_typed(serializer.dumps_typed(message)).artifact)


def text_bytes(result):
    error = result.error or ErrorInfo(name="")
    texts = [result.text, result.stdout, result.stderr, result.value or ""]
    return len("".join([*texts, error.message, error.traceback]).encode())


def test_six_megabytes_do_not_reach_sqlite(options, make_agent, plans, tmp_path, caplog):
    config = {"configurable": {"thread_id": "t"}}
    with SqliteSaver.from_conn_string(str(tmp_path / "chat.db")) as saver:
        agent = make_agent(sandbox_tool(**options), checkpointer=saver)
        plan = plans.of("print('start', 'x' * 6_000_000, 'end')")
        live = agent.invoke({"messages": [plan]}, config)["messages"][2].artifact
        for _ in range(3):
            state = agent.invoke({"messages": [plans.of("1")]}, config)
    assert isinstance(live, Result) and len(live.stdout) > 6_000_000 and not live.dropped_bytes
    kept = Result.model_validate(state["messages"][2].artifact)
    assert kept.stdout.startswith("start") and kept.stdout.endswith("end\n")
    assert text_bytes(kept) <= LIMIT and kept.dropped_bytes > 5_900_000
    assert sum(path.stat().st_size for path in tmp_path.glob("chat.db*")) < 3_000_000
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("character", ["x", "€"])
@pytest.mark.parametrize("field", ["stdout", "stderr", "value", "message", "traceback"])
def test_every_kind_of_text_is_bounded(field, character, caplog):
    text = character * 100_000
    error = ErrorInfo(name="E", **{field: text} if field in ErrorInfo.model_fields else {})
    fields = {field: text} if field in Result.model_fields else {}
    kept = stored(Result(text=text, error=error, dropped_bytes=1_000_000, **fields))
    assert LIMIT - 20 < text_bytes(kept) <= LIMIT
    assert kept.dropped_bytes > 1_060_000
    assert not caplog.records


def test_a_small_result_is_stored_whole():
    plot = Display(mime="image/png", data=bytes(100_000))
    result = Result(text="x" * 30_000, stdout="x" * 30_000, displays=[plot])
    assert artifact_for(result) is result and stored(result) == result


def test_displays_that_are_too_large_are_left_out_and_counted():
    sizes = [("image/png", 300_000), ("text/html", 70_000), ("image/png", 10), ("text/html", 10)]
    displays = [Display(mime=mime, data=bytes(size)) for mime, size in sizes]
    kept = stored(Result(displays=displays))
    assert kept.displays == displays[2:]
    assert kept.notes == ["2 of 4 displays were too large to store."]


def test_the_live_artifact_is_the_whole_result_in_every_way():
    result = Result(text="x" * 100_000)
    artifact = artifact_for(result)
    assert artifact == result == artifact
    assert artifact.model_dump() == result.model_dump()
    assert Result.model_validate_json(artifact.model_dump_json()) == result
    assert copy.deepcopy(artifact) == pickle.loads(pickle.dumps(artifact)) == result
