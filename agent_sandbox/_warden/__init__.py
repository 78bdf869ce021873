"""One small process for each owner, which starts the VMMs, holds their limits and reaps them.

It is apart from the owner so that it still acts when the owner is busy, stopped or killed. All but
`client` runs in that process, and uses the standard library alone.
"""
