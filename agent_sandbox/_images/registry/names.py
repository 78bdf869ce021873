"""The full form of an image's name, as Docker and Podman understand it."""

from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from agent_sandbox._images.origins import OciReference


@dataclass(frozen=True)
class FullName:
    registry: str
    path: str
    tag: str
    digest: str
    server: str
    """The host and port that answer for the registry."""

    @classmethod
    def of(cls, reference: OciReference) -> Self:
        from docker import auth

        registry, path = auth.split_repo_name(reference.repository)
        registry = auth.resolve_index_name(registry)
        server = registry
        if registry == auth.INDEX_NAME:
            server = urlsplit(auth.INDEX_URL).netloc
            path = path if "/" in path else f"library/{path}"
        return cls(registry, path, reference.tag or "latest", reference.digest, server)

    @property
    def scopes(self) -> list[str]:
        """The repository, each namespace above it, and the registry, narrowest first."""
        parts = [self.registry, *self.path.split("/")]
        return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]
