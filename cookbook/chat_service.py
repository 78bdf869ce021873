"""A chat service whose conversations survive restarts and move between workers. LangChain.

FastAPI runs under gunicorn with two workers. LangGraph keeps the messages in SQLite, and a store
keeps each sandbox. The scripted model runs each message as Python, so try `x = 21`, then `x * 2`.
A client that accepts application/x-ndjson gets a line for each piece of output, then the reply.
"""

import asyncio
import json
import os
import secrets
import shutil
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi import Path as InUrl
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from filelock import FileLock, Timeout
from gunicorn.app.base import BaseApplication
from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command
from models import command_line, langchain_model

from agent_sandbox import Allow, Ask, Image, Policy, Pool, Store, scope
from agent_sandbox.integrations.langchain import sandbox_tool

MAX_UPLOAD_BYTES = 10_000_000
JSON_LINES = "application/x-ndjson"
FileName = Annotated[str, InUrl(pattern=r"^[A-Za-z0-9][\w .-]{0,60}$")]
Message = Annotated[str, Body(embed=True, max_length=10_000)]


def review(request):
    """Put your own rule here. Code can hide a word, so only the policy is a guard."""
    return Ask("It may write a file for you.") if "/outputs" in request.code else Allow()


def make_app(model, users, data):
    """`users` maps each bearer token to a name. Put your own login in its place."""
    pool = Pool(warm=1, max_live=20)
    store = Store(data / "sandboxes")
    guest = {"policy": Policy(timeout=30, memory_mb=256), "image": Image.minimal()}
    tool = sandbox_tool(**guest, pool=pool, store=store, gate=review)
    limit = ModelCallLimitMiddleware(run_limit=10)  # a model can repeat a call for ever
    agent = create_agent(model, [tool], middleware=[limit])
    turns = set()

    @asynccontextmanager
    async def lifespan(app):
        # Closing the pool waits for the checkpoints that are still being written.
        async with pool, AsyncSqliteSaver.from_conn_string(str(data / "chat.db")) as saver:
            agent.checkpointer = saver
            await pool.aprewarm(**guest)  # so that the first user does not wait for a build
            yield
            for turn in turns:  # their clients have left
                turn.cancel()
            await asyncio.gather(*turns, return_exceptions=True)

    # Whoever names a scope holds its sandbox, so the name comes from the login, never the request.
    def logged_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
        if bearer.credentials not in users:
            raise HTTPException(401, "Unknown token.")
        return users[bearer.credentials]

    User = Annotated[str, Depends(logged_in)]

    @contextmanager
    def one_at_a_time(user):
        """Two turns at once would be two branches, and the next turn would see only one."""
        lock = FileLock(data / "locks" / user, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise HTTPException(409, "Your last message is still being answered.") from None
        try:
            yield
        finally:
            lock.release()

    async def take_turn(user, given, config, on_output):
        uploads = list((data / "uploads" / user).glob("*"))
        with one_at_a_time(user):
            async with scope(user, inputs=uploads, outputs=data / "downloads" / user):
                async for event in agent.astream(given, config, stream_mode="custom"):
                    on_output({"stream": event["stream"], "output": event["text"]})
            state = await agent.aget_state(thread(user))
        if state.interrupts:
            return {"approvals": {pause.id: pause.value["args"] for pause in state.interrupts}}
        return {"answer": state.values["messages"][-1].text}

    async def respond(request, user, given, config, **fields):
        """The turn is a task of its own, so a client that leaves does not cut it short."""
        outputs = asyncio.Queue()
        turn = asyncio.create_task(take_turn(user, given, config, outputs.put_nowait))
        turns.add(turn)
        turn.add_done_callback(turns.discard)
        turn.add_done_callback(lambda _: outputs.put_nowait(None))
        # Until there is output, a failure can still have its own status.
        first = await outputs.get()
        if first is None or JSON_LINES not in request.headers.get("accept", ""):
            return fields | await asyncio.shield(turn)

        async def lines():
            output = first
            while output is not None:
                yield json.dumps(output) + "\n"
                output = await outputs.get()
            yield json.dumps(fields | turn.result()) + "\n"

        return StreamingResponse(lines(), media_type=JSON_LINES)

    async def answer(request, user, message, config):
        message_id = secrets.token_hex(8)
        config = config | {"metadata": {"message_id": message_id}}
        return await respond(request, user, {"messages": [message]}, config, id=message_id)

    def thread(user):
        return {"configurable": {"thread_id": user}}

    app = FastAPI(lifespan=lifespan)

    @app.post("/chat")
    async def send(request: Request, user: User, message: Message):
        return await answer(request, user, message, thread(user))

    @app.put("/chat/{message_id}")
    async def edit(request: Request, user: User, message_id: str, message: Message):
        """The conversation goes back to before that message, and its sandbox goes with it."""
        wanted = {"source": "input", "message_id": message_id}
        found = [state async for state in agent.aget_state_history(thread(user), filter=wanted)]
        if not found:
            raise HTTPException(404, "You have no such message.")
        return await answer(request, user, message, found[0].config)

    @app.post("/approvals/{approval_id}")
    async def decide(request: Request, user: User, approval_id: str, decision: dict):
        """A decision's `type` is "approve", "reject", or "edit" with new `args`."""
        state = await agent.aget_state(thread(user))
        if approval_id not in [pause.id for pause in state.interrupts]:
            raise HTTPException(404, "You have no such approval to give.")
        return await respond(request, user, Command(resume={approval_id: decision}), thread(user))

    @app.put("/uploads/{name}", status_code=204)
    async def upload(user: User, name: FileName, request: Request):
        """From the next message on, the code finds the file in /inputs."""
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_UPLOAD_BYTES:
                raise HTTPException(413, f"A file may have up to {MAX_UPLOAD_BYTES:,} bytes.")
        with one_at_a_time(user):
            (data / "uploads" / user).mkdir(parents=True, exist_ok=True)
            (data / "uploads" / user / name).write_bytes(content)

    @app.get("/downloads/{name}")
    async def download(user: User, name: FileName):
        """A file from /outputs. It is an attachment, so no browser runs what the code wrote."""
        path = data / "downloads" / user / name
        if not path.is_file():
            raise HTTPException(404, "You have no such file.")
        return FileResponse(path, filename=name)

    @app.delete("/chat", status_code=204)
    async def forget(user: User):
        with one_at_a_time(user):
            await store.adelete(user)
            await agent.checkpointer.adelete_thread(user)
            for folder in ("uploads", "downloads"):
                shutil.rmtree(data / folder / user, ignore_errors=True)

    @app.get("/health")
    async def health():
        return {"worker": os.getpid()}

    return app


def main():
    parser = command_line(__doc__)
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument("--data", type=Path, default="chat-data", help="default: %(default)s")
    options = parser.parse_args()

    options.data.mkdir(mode=0o700, exist_ok=True)
    tokens = options.data / "tokens.json"
    if not tokens.exists():
        tokens.write_text(json.dumps({secrets.token_urlsafe(): name for name in ("ann", "bob")}))
    users = json.loads(tokens.read_text())
    for token, name in users.items():
        print(
            f"As {name}: curl 127.0.0.1:{options.port}/chat -H 'Authorization: Bearer {token}' "
            f"-N -H 'Accept: {JSON_LINES}' "
            """--json '{"message": "6 * 7"}'""",
            flush=True,
        )

    class Gunicorn(BaseApplication):
        def load_config(self):
            self.cfg.set("bind", f"127.0.0.1:{options.port}")
            self.cfg.set("workers", 2)
            self.cfg.set("worker_class", "uvicorn_worker.UvicornWorker")
            self.cfg.set("keepalive", 75)
            self.cfg.set("timeout", 600)  # a worker's first start may build the image
            self.cfg.set("control_socket_disable", True)

        def load(self):
            model = langchain_model(options, script=lambda message: [message])
            return make_app(model, users, options.data.absolute())

    Gunicorn().run()


if __name__ == "__main__":
    main()
