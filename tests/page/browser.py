"""Real Chromium, with a recording as its microphone and a test pattern as its camera."""

import contextlib
import shutil
import wave

import numpy as np
from playwright.sync_api import sync_playwright

from tests.conftest import _missing

QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --no-proxy-server"""


@contextlib.contextmanager
def chromium(microphone=None, flags=()):
    """A Playwright browser. `microphone` is a WAV file, played once each time that a page opens the device.

    A page gets the devices only from `new_context(permissions=["microphone", "camera"])`. Playwright runs
    an event loop in this thread until the block ends, so `asyncio.run` fails inside it.
    """
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        _missing("needs chromium on PATH")
    args = [*QUIET.split(), "--use-fake-device-for-media-stream", *flags]
    if microphone:
        args.append(f"--use-file-for-fake-audio-capture={microphone}%noloop")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=args)
        with contextlib.closing(browser):
            yield browser


def save_microphone(path, samples, rate):
    """Float samples as a file for `chromium`, after a second of silence in which the device can start."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((np.pad(samples, rate).clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path
