"""Builds the images that the tests boot on Firecracker, since an emulated host has no network.

It builds those of the contract tier, and with `--all` those of every test.
"""

import sys
import tempfile
from pathlib import Path

from hostile.image import HOSTILE
from images import samples
from real_packages import real_packages

from agent_sandbox import Image
from agent_sandbox._backends.registry import backend_named
from agent_sandbox._cli.console import showing_progress

if __name__ == "__main__":
    languages = Image(packages=(), programs=["node", "Rscript"])
    images = [Image.minimal(), languages, samples.TAKEN_OVER]
    with tempfile.TemporaryDirectory() as scratch, showing_progress("Building"):
        if "--all" in sys.argv:
            real_packages()
            images += [Image(), Image.coding(), HOSTILE, samples.TOOLCHAIN]
            images += [samples.busybox_image(Path(scratch)), samples.clients_image()]
        for image in images:
            backend_named("firecracker").prepare(image)
