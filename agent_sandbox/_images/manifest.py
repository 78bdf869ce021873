"""An image's description as text."""

from agent_sandbox._images.image import Image


def label(image: Image) -> str:
    """One line, for a person."""
    parts = [*image.packages, *image.programs, *(place for place, _ in image.files)]
    return ", ".join(parts) or "minimal"
