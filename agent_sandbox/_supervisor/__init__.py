"""One small process for each owner, which starts the VMMs, holds their limits and reaps them.

It is apart from the owner so that it still acts when the owner is busy, stopped or killed. The
janitor is its portable counterpart. `client` and `janitor` are the owner's side; the rest runs in
those processes, and uses the standard library alone.
"""
