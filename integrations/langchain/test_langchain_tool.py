"""What the tool takes and returns, and LangChain's own suites for tools."""

import json

import pytest
from langchain.agents import create_agent
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from langchain_tests import integration_tests, unit_tests

from agent_sandbox import Image, Result
from agent_sandbox.integrations.langchain import sandbox_tool


def call(arguments):
    return {"type": "tool_call", "id": "1", "name": "run_code", "args": arguments}


class Standard:
    @pytest.fixture(autouse=True)
    def _tool(self, options):
        self._made = sandbox_tool(**options)

    @property
    def tool_constructor(self):
        return self._made

    @property
    def tool_invoke_params_example(self):
        return {"code": "6 * 7"}


class TestUnit(Standard, unit_tests.ToolsUnitTests):
    pass


class TestIntegration(Standard, integration_tests.ToolsIntegrationTests):
    pass


def test_the_message_holds_the_rendering_and_the_result(options):
    message = sandbox_tool(**options).invoke(call({"code": "echo hi", "language": "bash"}))
    assert message.content.strip() == "hi"
    assert isinstance(message.artifact, Result) and message.artifact.stdout == "hi\n"


def test_the_model_is_offered_code_and_the_images_languages():
    offered = convert_to_openai_tool(sandbox_tool(image=Image(programs=["node"])))["function"]
    assert offered["parameters"]["properties"].keys() == {"code", "language"}
    languages = offered["parameters"]["properties"]["language"]["enum"]
    assert languages == ["python", "bash", "javascript"]


def test_arguments_of_another_shape_are_an_error_and_the_run_goes_on(
    misshapen, options, make_agent, plans
):
    plan = plans.of([["run_code", misshapen]])
    *_, error, answer = make_agent(sandbox_tool(**options)).invoke({"messages": [plan]})["messages"]
    assert error.status == "error"
    assert '{"code": "<source code>"}' in json.loads(answer.text)[0]


@pytest.mark.parametrize("responses_api", [True, False])
def test_the_openai_client_is_given_a_plot_only_where_its_api_takes_one(
    responses_api, options, openai_server
):
    model = ChatOpenAI(
        model="gpt-4o", base_url=openai_server.url, api_key="none", use_responses_api=responses_api
    )
    create_agent(model, [sandbox_tool(**options)]).invoke({"messages": ["Plot it."]})
    if responses_api:
        openai_server.check_plot_was_sent()
    else:
        openai_server.check_only_text_was_sent()


def test_images_can_be_turned_off(options, plotting):
    message = sandbox_tool(**options, images=False).invoke(call({"code": plotting}))
    assert "Images are not shown to you" in message.content
    assert message.artifact.displays[0].mime == "image/png"
