import pytest

from tests.server.served import SENTENCE, read_wav, start

SMALL_LIMITS = """--max-body-bytes 3000000 --max-image-pixels 10000 --max-audio-seconds 8
--max-chat-audio-seconds 5 --max-video-seconds 3 --max-video-frames 25 --max-media-parts 3
--max-speech-chars 100 --max-model-len 1024"""


@pytest.fixture(scope="package")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="package")
def strict(default_parts, media_folder, tmp_path_factory):
    """The cascade with --omni, small limits, and access to one folder and to loopback."""
    access = ("--allowed-local-media-path", media_folder, "--allowed-media-domains", "127.0.0.1")
    with start(tmp_path_factory.mktemp("strict"), "--omni", *access, *SMALL_LIMITS.split()) as served:
        yield served


@pytest.fixture(scope="package")
def spoken(cascade):
    """`SENTENCE`, as samples at 48 kHz."""
    return read_wav(cascade.say(SENTENCE, sample_rate=48_000), 48_000)
