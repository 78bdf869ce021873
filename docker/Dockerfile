# An image in which sandboxes run under gVisor, as an ordinary user. Build it from the root of a
# clone. docs/hosts.md has the flags that `docker run` needs.
ARG BASE=python:3.13-slim
FROM $BASE

ARG EXTRAS=langchain
COPY pyproject.toml README.md LICENSE /src/
COPY agent_sandbox /src/agent_sandbox
COPY runtime /src/runtime
RUN pip install --no-cache-dir "/src[$EXTRAS]" && useradd --create-home --uid 1000 app

USER 1000
WORKDIR /home/app
ENV AGENT_SANDBOX_BACKEND=gvisor
# This fetches gVisor and builds the guests' image. Nothing can boot during a build, so each
# container's first sandbox does that.
RUN agent-sandbox prepare --backend gvisor
CMD ["agent-sandbox", "doctor"]
