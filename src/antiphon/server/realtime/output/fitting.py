"""Finds what is too long for the context however much is forgotten. Only the worker can count tokens."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from antiphon.protocol.errors import AntiphonError, LimitExceeded
from antiphon.protocol.info import Task
from antiphon.protocol.sampling import SamplingParams
from antiphon.server.realtime.history import bulk, oldest_turns
from antiphon.server.realtime.items import Item
from antiphon.server.realtime.output.prompt import chat_request
from antiphon.server.realtime.session import Session
from antiphon.server.realtime.settings import Settings

TOO_LONG = "context_length_exceeded"


class Misfit(LimitExceeded):
    """A prompt fails for these items, and so would every later one that held them."""

    def __init__(self, cause: AntiphonError, items: list[Item]) -> None:
        super().__init__(
            f"The item {items[0].id} is too long, and is deleted. {cause.message}", code=TOO_LONG
        )
        self.items = items


async def _overflow(session: Session, settings: Settings, items: Sequence[Item]) -> AntiphonError | None:
    """The worker's refusal of these items after the system messages, if it is for their length."""
    rules = [item for item in session.history.items if item.kind == "system"]
    try:
        request = await chat_request(session, settings, [*rules, *(items or [Item("user", parts=(".",))])])
        async with session.run(replace(request, sampling=SamplingParams(max_tokens=1)), False) as events:
            await anext(events)
    except AntiphonError as error:
        return error if error.code == TOO_LONG else None  # Any other is for a response to report.
    return None


def _with_its_turn(item: Item, earlier: Sequence[Item]) -> list[Item]:
    """A function's output cannot be read without its call, and the question that led to that."""
    if item.kind != "function_call_output":
        return [item]
    forgotten = set(oldest_turns(earlier, 0))
    return [*(each for each in earlier if each not in forgotten and each.kind != "system"), item]


def _answers(session: Session, settings: Settings) -> bool:
    return session.service.info.does(Task.GENERATE) and settings.type != "transcription"


def _is_long(session: Session, *texts: object) -> bool:
    """No token is shorter than a byte, so most texts need no counting."""
    size = sum(len(text.encode()) for text in texts if isinstance(text, str))
    return 2 * size > session.service.info.max_model_len


async def check_settings(session: Session, settings: Settings) -> None:
    old, tools = session.settings, json.dumps(settings.tools, ensure_ascii=False)
    is_same = (settings.instructions, settings.tools) == (old.instructions, old.tools)
    if is_same or not _answers(session, settings) or not _is_long(session, settings.instructions, tools):
        return
    if error := await _overflow(session, settings, []):
        name = "instructions" if len(settings.instructions) > len(tools) else "tools"
        raise LimitExceeded(f"`session.{name}` is too long. {error.message}", f"session.{name}", TOO_LONG)


async def check_item(session: Session, item: Item, answers_items: bool) -> None:
    """Counting a picture or a sound sets its encoder going, so it waits for `check_new_items` if it can."""
    history, settings = session.history, session.settings
    is_long = _is_long(session, item.text, *item.parts, *(sound.transcript for sound in item.sounds))
    # A duplex model's context is not made of items, and its camera's frames must not keep it waiting.
    displaces = answers_items and settings.may_forget and not history.has_room(item)
    if not _answers(session, settings) or not (is_long or displaces):
        return
    if error := await _overflow(session, settings, _with_its_turn(item, history.items)):
        raise LimitExceeded(f"The item is too long. {error.message}", "item", TOO_LONG)


async def check_new_items(session: Session, items: Sequence[Item]) -> None:
    """For a prompt that is too long: raises `Misfit` if what came since the last answer is to blame.

    It goes by the session's settings, so one response's long instructions cost no item its place.
    """
    new = takewhile(lambda item: not item.response_id, reversed(items))
    misfits, cause = list[Item](), None
    for item in sorted((item for item in new if item.kind != "system"), key=bulk, reverse=True):
        turn = _with_its_turn(item, [each for each in items[: items.index(item)] if each not in misfits])
        if not (error := await _overflow(session, session.settings, turn)):
            break
        if not misfits and await _overflow(session, session.settings, []):
            return
        misfits.append(item)
        cause = cause or error
    if cause:
        raise Misfit(cause, misfits)
