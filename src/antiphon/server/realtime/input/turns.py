"""Taking turns: what follows when the person starts, pauses and stops."""

import asyncio
import time

from antiphon.protocol.errors import InvalidRequest, LimitExceeded
from antiphon.protocol.info import Task
from antiphon.protocol.parts import Samples
from antiphon.server.realtime.input.microphone import SAMPLES_A_MS, Change, Microphone
from antiphon.server.realtime.input.pause import Pause
from antiphon.server.realtime.input.transcriber import LiveSound, Transcriber
from antiphon.server.realtime.items import Item, Sound
from antiphon.server.realtime.outbox import new_id
from antiphon.server.realtime.output.draft import Draft, EarlyDraft, Primer
from antiphon.server.realtime.output.prompt import until_transcribed
from antiphon.server.realtime.output.responder import Responder
from antiphon.server.realtime.output.response import Order
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Transcription, TurnDetection
from antiphon.text.turn_ends import has_words

_SLICES_A_SECOND = 4  # Other conversations get the event loop between slices.
_SHORTEST_COMMIT = 0.1
_UNANSWERED_KEPT = 8
_TAIL_SECONDS = 1  # So little speech, on the heels of a question, is the rest of its sentence.


class Turns:
    def __init__(self, session: Session, responder: Responder, transcriber: Transcriber) -> None:
        self._session = session
        self._responder = responder
        self._transcriber = transcriber
        self._microphone = Microphone(session.service.limits.max_turn_seconds)
        self.item_id = new_id("item")  # Of the turn to come
        self.may_answer = True  # If not, turns only make the person's items.
        self._paused_at = 0.0
        self._has_cut_in = False  # This turn stopped the answer to the last.
        self._is_held = False  # Speech over an answer, of which the client is not told until it is a turn
        self._pause: Pause | None = None
        self._quiet_since = 0  # A position in the microphone's sound
        self._early: Item | None = None  # The turn as it will be if the pause lasts
        self._early_options: Transcription | None = None  # The settings of its transcript
        self._live: LiveSound | None = None  # The turn so far, if it is transcribed as it comes
        self._ahead: Draft | None = None
        self._handed: Draft | None = None  # That of a turn that has ended, until its response takes it
        self._unanswered: list[Item] = []
        self._answering: asyncio.Task[None] | None = None

    def check_room(self, seconds: float) -> None:
        most = self._session.service.limits.max_turn_seconds
        if not self._detection and self._microphone.seconds + seconds > most:
            raise LimitExceeded(f"The input audio buffer is limited to {most} seconds: commit or clear it.")

    async def hear(self, samples: Samples, rate: int) -> None:
        session, microphone, step = self._session, self._microphone, rate // _SLICES_A_SECOND
        session.service.info.require(Task.TRANSCRIBE, "audio")
        for start in range(0, len(samples), step):
            if start:
                await asyncio.sleep(0)
            await self._transcriber.keep_up()
            for change in microphone.add(samples[start : start + step], rate, self._detection):
                await self._notice(change)
            self._feed(microphone.judged)
        if self._early and self._live and self._early.sounds[0].transcript != self._live.words:
            self._discard()  # The last words came during the pause.
        if microphone.pause is not None and not (self._early or self._is_held):
            self._work_ahead()
        self._end_long_silence()

    def reconsider(self) -> None:
        """The history or the settings have changed, so work done ahead is of no use."""
        if self._early_options != self._session.settings.transcription:
            self._discard()
        for work in (self._session.priming, self._ahead):
            if work:
                work.cancel()
        self._ahead = None
        if self._microphone.turn_start is not None and self._answers and not self._is_held:
            Primer(self._session)
            if self._early:
                self._work_ahead()

    def commit(self, shortest: float = _SHORTEST_COMMIT, is_answered: bool = False) -> None:
        audio = self._microphone.everything()  # First, since the resampler holds the last millisecond.
        if (seconds := self._microphone.seconds) < shortest:
            message = f"The input audio buffer is too small: it has {1000 * seconds:.0f} ms, and needs 100."
            raise InvalidRequest(message, code="input_audio_buffer_commit_empty")
        self._feed(self._microphone.end)
        item = Item("user", self.item_id, (self._ended(Sound.recorded(self._session.service, audio)),))
        self.clear()
        self._commit(item)
        if is_answered:
            self._stop_answering()
            self._owe_answer(item, now := time.monotonic(), now)

    def clear(self) -> None:
        self._microphone.empty()
        self._abandon_live()
        self._discard()
        self.reconsider()

    def leave_unanswered(self) -> None:
        """The client has asked for a response itself, or for none."""
        self._unanswered.clear()
        self._abandon_answer()

    def open_owed_response(self) -> None:
        """A client may cancel a turn's answer as soon as the turn ends, before its words are known."""
        if self._answering and not self._responder.current:
            self.leave_unanswered()
            self._responder.start(Order(self._session.settings, list(self._session.history.items)))

    @property
    def _detection(self) -> TurnDetection | None:
        return self._session.settings.audio.input.turn_detection

    @property
    def _answers(self) -> bool:
        detection, settings = self._detection, self._session.settings
        is_answered = self.may_answer and settings.type != "transcription"
        return bool(detection and detection.create_response and is_answered)

    @property
    def _is_semantic(self) -> bool:
        """A duplex model takes its turns for itself."""
        return bool(self._detection and self._detection.type == "semantic_vad" and self.may_answer)

    @property
    def _is_responding(self) -> bool:
        return bool(self._responder.current) or time.monotonic() < self._session.plays_until

    async def _notice(self, change: Change) -> None:
        match change:
            case "started":
                self._abandon_live()
                self._discard()
                self._is_held = self._is_semantic and self._is_responding
                if not self._is_held:
                    self._begin_turn()
            case "paused":
                self._paused_at = time.monotonic()
                if self._is_held and await self._judge().interrupts():
                    self._begin_turn()
            case "resumed":
                self._discard()
                if self._live:
                    self._live.earlier_words = self._live.words
            case "continued" if self._is_held:
                self._begin_turn()
            case "lasted" if self._is_held:
                # Once the answer is over, "okay" may be the reply to it.
                if has_words(await self._judge().words() or "") and not self._is_responding:
                    self._begin_turn()
                    self._end_turn()
                else:
                    self._discard()
                    self._microphone.clear(self._microphone.judged)
            case "lasted" if self._is_semantic:
                if not self._early:
                    self._work_ahead()
                # The sound that follows waits, so the turns are the same at whatever pace it is sent.
                if await self._judge().is_unfinished() and self._detection:
                    self._microphone.patience_ms = self._detection.patience_ms
                else:
                    self._end_turn()
            case "lasted" | "stopped":
                if self._is_held:
                    self._begin_turn()
                self._end_turn()

    def _judge(self) -> Pause:
        if not self._pause:
            self._pause = Pause(self._session, self._transcriber, self._microphone.turn())
            self._early_options = self._session.settings.transcription
        return self._pause

    def _begin_turn(self) -> None:
        session, start, self._is_held = self._session, self._microphone.turn_start, False
        if start is None:  # The buffer was cleared or committed while its words were awaited.
            return
        start_ms = start // SAMPLES_A_MS
        session.emit("input_audio_buffer.speech_started", audio_start_ms=start_ms, item_id=self.item_id)
        interrupts = session.settings.interrupts(session.service)
        self._has_cut_in = interrupts and bool(self._answering or self._responder.current)
        if interrupts:
            self._abandon_answer()
            self._responder.interrupt("turn_detected")
        self.reconsider()

    def _feed(self, until: int) -> None:
        microphone = self._microphone
        start = (None if self._is_held else microphone.turn_start) if self._detection else microphone.start
        options = self._session.settings.transcription
        if self._live and (self._live.start, self._live.options) != (start, options):
            self._abandon_live()  # The settings changed, or the buffer overflowed.
        has_room = microphone.seconds < self._session.service.limits.max_turn_seconds
        if not self._live and start is not None and start < until and has_room:
            self._live = self._transcriber.transcribe_live(self.item_id, start)
        if self._live and self._live.end < until:
            self._live.add(microphone.slice(self._live.end, until))

    def _ended(self, sound: Sound) -> Sound:
        live, self._live = self._live, None
        return live.finish(sound.audio) if live else sound

    def _abandon_live(self) -> None:
        live, self._live = self._live, None
        if live and live.transcription:
            live.transcription.cancel()
            if live.options and live.words:  # The client has been told words that belong to no turn.
                self.item_id = new_id("item")

    def _turn(self) -> Item:
        if self._early:
            return self._early
        assert self._detection
        audio = self._microphone.turn()
        sound = (self._pause and self._pause.whole) or Sound.recorded(self._session.service, audio)
        item = Item("user", self.item_id, (sound,))
        if self._has_cut_in and audio.seconds < _TAIL_SECONDS + self._detection.prefix_padding_ms / 1000:
            item.round = self._session.history.rounds
        return item

    def _work_ahead(self) -> None:
        if self._is_semantic:
            self._judge()
        session, self._early = self._session, self._turn()
        self._early_options = session.settings.transcription
        [sound] = self._early.sounds
        if self._live:
            sound.transcript = self._live.words
            if self._live.words == self._live.earlier_words:  # The latest speech is still being heard.
                return
        elif sound.needs_transcript or session.settings.type == "transcription":
            self._transcriber.transcribe(sound)
        if self._answers and not self._responder.current:
            self._ahead = EarlyDraft(session, self._early)

    def _discard(self) -> None:
        if self._early and (transcription := self._early.sounds[0].transcription):
            transcription.cancel()
        for work in self._ahead, self._pause:
            if work:
                work.cancel()
        self._early = self._ahead = self._pause = None

    def _end_turn(self) -> None:
        if self._microphone.turn_start is None or not self._detection:  # Either changed during a wait.
            return
        self._feed(self._microphone.judged)
        microphone, item, ahead, now = self._microphone, self._turn(), self._ahead, time.monotonic()
        began = now if microphone.pause is None else self._paused_at
        self._early = self._ahead = self._pause = None
        item.parts = (self._ended(item.sounds[0]),)
        microphone.clear(microphone.judged)
        end_ms = microphone.judged // SAMPLES_A_MS
        self._session.emit("input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=item.id)
        self._stop_answering()
        self._handed = ahead
        self._commit(item)
        if self._answers:
            self._owe_answer(item, began, now)
        else:
            self._stop_answering()

    def _owe_answer(self, item: Item, began: float, turn_ended: float) -> None:
        self._unanswered = [*self._unanswered[-_UNANSWERED_KEPT:], item]
        self._answering = self._session.spawn(self._answer(began, turn_ended))

    def _end_long_silence(self) -> None:
        """With `idle_timeout_ms`, a silence after the answer has played counts as a turn."""
        session, microphone = self._session, self._microphone
        timeout = self._detection and self._detection.idle_timeout_ms
        is_busy = microphone.turn_start is not None or self._answering or self._responder.current
        if not timeout or is_busy or time.monotonic() < session.plays_until:
            self._quiet_since = microphone.end
        elif microphone.end - self._quiet_since >= timeout * SAMPLES_A_MS:
            start, end = self._quiet_since // SAMPLES_A_MS, microphone.end // SAMPLES_A_MS
            span = {"audio_start_ms": start, "audio_end_ms": end}
            session.emit("input_audio_buffer.timeout_triggered", item_id=self.item_id, **span)
            self._quiet_since = microphone.end
            self._commit(Item("user", self.item_id, (Sound(None, ""),)))
            if self._answers:
                self._responder.start(Order(session.settings, list(session.history.items)))

    async def _answer(self, began: float, turn_ended: float) -> None:
        """Sound in which the model finds no words gets no answer."""
        session = self._session
        await until_transcribed(self._unanswered)
        while current := self._responder.current:
            await current.done.wait()
        sounds, self._unanswered = [turn.sounds[0] for turn in self._unanswered], []
        if any(has_words(sound.transcript or "") or not sound.needs_transcript for sound in sounds):
            items, ahead, self._handed = list(session.history.items), self._handed, None
            self._responder.start(
                Order(session.settings, items, began=began, turn_ended=turn_ended, ahead=ahead)
            )
        self._answering = None
        self._stop_answering()

    def _abandon_answer(self) -> None:
        """The next prompt is the same whether or not the response had begun."""
        if self._answering:
            self._session.history.end_round()
        self._stop_answering()

    def _stop_answering(self) -> None:
        for work in (self._answering, self._handed):
            if work:
                work.cancel()
        self._answering = self._handed = None

    def _commit(self, item: Item) -> None:
        session, history = self._session, self._session.history
        self.item_id = new_id("item")
        history.make_room(item, session.settings.may_forget)
        history.add(item)
        session.emit("input_audio_buffer.committed", previous_item_id=history.before(item), item_id=item.id)
        history.announce("added", item)
        history.announce("done", item)
        self._transcriber.report(item)
