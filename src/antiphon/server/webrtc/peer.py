"""One WebRTC call: a conversation, carried by an audio track each way and a data channel."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from aiortc import (
    MediaStreamTrack,
    RTCConfiguration,
    RTCDataChannel,
    RTCIceServer,
    RTCPeerConnection,
    RTCSessionDescription,
)
from aiortc.mediastreams import MediaStreamError
from aiortc.sdp import SessionDescription
from av import AudioFrame

from antiphon.protocol.errors import AntiphonError, InvalidRequest, LimitExceeded, LoadError, Unavailable
from antiphon.protocol.info import Task
from antiphon.protocol.parts import INPUT_RATE, Samples
from antiphon.server.realtime.conversation import Conversation
from antiphon.server.realtime.dialects.openai import Dialect
from antiphon.server.realtime.outbox import error_event, new_id
from antiphon.server.schemas.fields import Json
from antiphon.server.service import Service
from antiphon.server.sockets import first_of
from antiphon.server.webrtc.playback import Playback
from antiphon.server.webrtc.sideband import Sideband

SETUP_SECONDS = 20
_MAX_SIDEBANDS = 4
_UNHANDLED_BYTES = 16 * 2**20  # A peer cannot be made to wait, so one that gets this far ahead is cut off.
_UNSENT_BYTES = 128 * 1024
_MESSAGE_BYTES = 256  # What a message costs beyond its contents
_LAST_WORDS_SECONDS = 0.2
_GAP_SECONDS = 2
# The peer is found when it calls us, so an offer cannot aim packets at an address of its choosing.
_CANDIDATE = re.compile(r"a=(candidate|end-of-candidates)")


def read_stun_server(text: str) -> str:
    found = re.fullmatch(r"(?:stun:)?([a-z\d][\w.-]*(?::(\d{1,5}))?)", text, re.IGNORECASE | re.ASCII)
    if not found or not 0 < int(found[2] or 1) < 2**16:
        raise LoadError(f"--stun-server takes HOST:PORT, with a name or an IPv4 address, not {text}.")
    return found[1]


def _read_offer(sdp: str) -> tuple[str, SessionDescription]:
    sdp = "".join(f"{line}\r\n" for line in sdp.strip().splitlines() if not _CANDIDATE.match(line))
    try:
        offer = SessionDescription.parse(sdp)
    except Exception as error:  # The parser has no error of its own.
        raise InvalidRequest("The offer is not valid SDP.", "sdp") from error
    if sorted(media.kind for media in offer.media) not in (["audio"], ["application", "audio"]):
        message = (
            "The offer must have one audio section, and may have a data channel. Send pictures as items."
        )
        raise InvalidRequest(message, "sdp")
    if not all(media.dtls and media.dtls.fingerprints for media in offer.media):
        raise InvalidRequest("The offer has no DTLS fingerprint.", "sdp")
    return sdp, offer


async def _next_sound(track: MediaStreamTrack) -> tuple[Samples, int]:
    """A muted sender may send nothing, and its turn must still end, so a long gap counts as silence."""
    for _ in range(10 * _GAP_SECONDS):  # In short waits, or a stall of our own would look like a gap.
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                frame = await track.recv()
            assert isinstance(frame, AudioFrame)
            channels = frame.to_ndarray().reshape(frame.samples, -1)
            return channels.mean(axis=1, dtype=np.float32) / 32768, frame.sample_rate
    return np.zeros(_GAP_SECONDS * INPUT_RATE, np.float32), INPUT_RATE


class PeerCall:
    def __init__(self, service: Service, sdp: str, settings: Json) -> None:
        self._service = service
        self._sdp, offer = _read_offer(sdp)
        self._playback = Playback(self._announce)
        self._plays = any(
            media.kind == "audio" and media.direction not in ("sendonly", "inactive") for media in offer.media
        )
        self._awaits_channel = len(offer.media) > 1
        self._conversation = Conversation(service, settings, self._playback if self._plays else None)
        self._sidebands: set[Sideband] = set()
        self._session: Json | None = None  # As the caller was last told it
        self._obeying = asyncio.Lock()
        self.over = asyncio.Event()
        self._channel: RTCDataChannel | None = None
        self._ready, self._drained = asyncio.Event(), asyncio.Event()
        self._inbox: asyncio.Queue[tuple[str | bytes | tuple[Samples, int], int]] = asyncio.Queue()
        self._unhandled = 0
        stun = self._service.stun_server  # Given no list at all, aiortc would ask Google.
        self._peer = RTCPeerConnection(RTCConfiguration([RTCIceServer(f"stun:{stun}")] if stun else []))
        self._peer.on("datachannel", self._adopt)
        self._peer.on("connectionstatechange", self._follow_state)

    async def answer(self) -> str:
        """After this, whatever it does, the caller owes the call a `start` or a `close`."""
        peer = self._peer
        try:
            await peer.setRemoteDescription(RTCSessionDescription(self._sdp, "offer"))
            if peer.getTransceivers()[0].stopped:
                raise ValueError("its audio has none of Opus, G.722 and G.711")
            if self._plays:
                peer.addTrack(self._playback)
            answer = await peer.createAnswer()
        except Exception as error:
            raise InvalidRequest(f"The offer cannot be answered: {str(error)[:200]}.", "sdp") from error
        await peer.setLocalDescription(answer)
        if "a=candidate" not in peer.localDescription.sdp:
            raise Unavailable("WebRTC needs a network interface besides loopback, and the server has none.")
        return peer.localDescription.sdp

    def start(self) -> asyncio.Task[None]:
        """The task has the caller's tenant in its context, and aiortc's callbacks only queue work for it."""
        self._running = asyncio.create_task(self._run())
        return self._running

    async def hang_up(self) -> None:
        self.over.set()
        await asyncio.wait([self._running])

    async def _run(self) -> None:
        works = [self._until_idle(), self._obey(), self._tell()]
        if track := self._peer.getReceivers()[0].track:
            works.append(self._listen(track))
        try:
            await first_of(self.over.wait(), *works)
        finally:
            await self.close()

    @contextmanager
    def join(self) -> Iterator[Sideband]:
        """Leaving does not end the call."""
        if len(self._sidebands) >= _MAX_SIDEBANDS:
            raise LimitExceeded(f"The limit is {_MAX_SIDEBANDS} WebSockets on one call.", "call_id")
        self._sidebands.add(sideband := Sideband(self._conversation, self._obeying))
        if self._session:
            sideband.add({"type": "session.created", "event_id": new_id("event"), "session": self._session})
        try:
            yield sideband
        finally:
            self._sidebands.discard(sideband)

    async def close(self) -> None:
        self.over.set()
        for sideband in self._sidebands:
            sideband.end("The call has ended.")
        self._conversation.close()
        await self._peer.close()

    def _announce(self, change: str, response_id: str) -> None:
        self._conversation.emit(f"output_audio_buffer.{change}", response_id=response_id)

    def _follow_state(self) -> None:
        if self._peer.connectionState in ("closed", "failed"):
            self.over.set()
        elif self._peer.connectionState == "connected" and not self._awaits_channel:
            self._ready.set()

    def _adopt(self, channel: RTCDataChannel) -> None:
        """The first channel carries the events. OpenAI's clients name it `oai-events`."""
        if self._channel:
            return channel.close()
        self._channel, channel.bufferedAmountLowThreshold = channel, _UNSENT_BYTES
        channel.on("message", lambda message: self._arrive(message, len(message)))
        channel.on("bufferedamountlow", self._drained.set)
        channel.on("close", self.over.set)
        self._ready.set()

    def _arrive(self, message: str | bytes | tuple[Samples, int], size: int) -> None:
        self._unhandled += size + _MESSAGE_BYTES
        if self._unhandled > _UNHANDLED_BYTES:
            return self.over.set()
        self._inbox.put_nowait((message, size + _MESSAGE_BYTES))

    async def _listen(self, track: MediaStreamTrack) -> None:
        await self._ready.wait()
        with suppress(MediaStreamError):
            while True:
                samples, rate = await _next_sound(track)
                if self._service.info.does(Task.TRANSCRIBE):
                    self._arrive((samples, rate), samples.nbytes)
        await self.over.wait()

    async def _obey(self) -> None:
        conversation = self._conversation
        while True:
            message, size = await self._inbox.get()
            self._unhandled -= size
            async with self._obeying:
                if isinstance(message, tuple):
                    await conversation.hear(*message)
                else:
                    await conversation.take(conversation.receive, message)

    async def _tell(self) -> None:
        await self._ready.wait()
        dialect = Dialect()
        async for event in self._conversation.events():
            self._session = event.get("session", self._session)
            for sideband in self._sidebands:
                sideband.add(event)
            for translated in dialect.outward(event):
                self._send(translated)
            while self._channel and self._channel.bufferedAmount > _UNSENT_BYTES:
                self._drained.clear()
                await self._drained.wait()

    def _send(self, event: Json) -> None:
        if self._channel and self._channel.readyState == "open":
            try:
                self._channel.send(json.dumps(event, ensure_ascii=False, separators=(",", ":")))
            except ValueError:
                error = LimitExceeded(f"A {event['type']} event was too large for the data channel.")
                self._channel.send(json.dumps(error_event(error)))

    async def _until_idle(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ready.wait(), SETUP_SECONDS)
            reason = await self._conversation.until_idle()
            self._send(error_event(AntiphonError(reason, code="session_expired")))
            await asyncio.sleep(_LAST_WORDS_SECONDS)
