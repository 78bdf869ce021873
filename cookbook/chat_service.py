"""A FastAPI service in which each user has a conversation, and a sandbox. LangChain.

One agent serves everybody. The scripted model runs each message as Python, so try `x = 21` and
then `x * 2`. Conversations live in the process: with several workers, keep a user on one of them.
"""

import asyncio
import secrets
from collections import defaultdict
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from models import command_line, langchain_model

from agent_sandbox import Image, Policy, Pool, scope
from agent_sandbox.integrations.langchain import sandbox_tool


def make_app(model, users):
    """`users` maps each bearer token to a name. Put your own login in its place."""
    pool = Pool(warm=1, max_live=20, idle_timeout=1800)
    guest = {"policy": Policy(timeout=30, memory_mb=256), "image": Image.minimal()}
    history = InMemorySaver()
    agent = create_agent(
        model,
        tools=[sandbox_tool(**guest, pool=pool)],
        middleware=[ModelCallLimitMiddleware(run_limit=10)],  # a model can repeat a call for ever
        checkpointer=history,
    )
    one_turn_at_a_time = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def lifespan(app):
        async with pool:
            await pool.aprewarm(**guest)  # so that the first user does not wait for a build
            yield

    # Whoever names a scope holds its sandbox, so the name comes from the login, never the request.
    def logged_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
        if bearer.credentials not in users:
            raise HTTPException(401, "Unknown token.")
        return users[bearer.credentials]

    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def chat(
        user: Annotated[str, Depends(logged_in)],
        message: Annotated[str, Body(embed=True, max_length=10_000)],
    ):
        config = {"configurable": {"thread_id": user}}
        async with one_turn_at_a_time[user], scope(user):
            state = await agent.ainvoke({"messages": [message]}, config)
        return {"answer": state["messages"][-1].text}

    @app.delete("/chat", status_code=204)
    async def forget(user: Annotated[str, Depends(logged_in)]):
        async with one_turn_at_a_time[user]:
            await scope(user).aclose()
            await history.adelete_thread(user)

    return app


def main():
    parser = command_line(__doc__)
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    options = parser.parse_args()

    users = {secrets.token_urlsafe(): name for name in ("ann", "bob")}
    for token, name in users.items():
        print(
            f"As {name}: curl 127.0.0.1:{options.port}/chat -H 'Authorization: Bearer {token}' "
            """--json '{"message": "6 * 7"}'""",
            flush=True,
        )
    model = langchain_model(options, script=lambda message: [message])
    uvicorn.run(make_app(model, users), host="127.0.0.1", port=options.port)


if __name__ == "__main__":
    main()
