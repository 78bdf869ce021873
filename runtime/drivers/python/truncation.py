"""Keeps the texts in a result to a size that the host accepts."""

_MAX_TEXT_LENGTH = 2 * 1024 * 1024


def truncate(text: str) -> str:
    excess = len(text) - _MAX_TEXT_LENGTH
    if excess <= 0:
        return text
    half = _MAX_TEXT_LENGTH // 2
    return f"{text[:half]}\n[... {excess} characters dropped ...]\n{text[-half:]}"
