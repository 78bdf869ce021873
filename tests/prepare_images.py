"""Builds what the tests will boot on Firecracker, ahead of a host that has no network."""

import sys
import tempfile
from pathlib import Path

from hostile.image import HOSTILE
from images import samples

from agent_sandbox import Image
from agent_sandbox._backends import backend_named
from agent_sandbox._cli.console import showing_progress

if __name__ == "__main__":
    images = [Image.minimal()]
    if "--slow" in sys.argv:
        images += [Image(), Image(packages=(), programs=["node", "Rscript"])]
        scratch = tempfile.TemporaryDirectory()
        images += [samples.TOOLCHAIN, samples.busybox_image(Path(scratch.name))]
        images += [samples.clients_image(), samples.TAKEN_OVER, HOSTILE]
    with showing_progress("Building"):
        for image in images:
            backend_named("firecracker").prepare(image)
