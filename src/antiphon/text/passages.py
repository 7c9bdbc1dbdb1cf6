"""Divides a long answer into passages, for a talker that can say only so much at once."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable

_SENTENCE_END = re.compile(r"""(?:[.!?…।؟]["')”’*]*\s|[。！？\n]["')”’」]*)\s*\S?\Z""")
_WORD = re.compile(r"[\w\ufffd]")  # Or the last passage might have nothing to say.
_WORD_END = re.compile(r"[\s，、；：].?\Z")
_CONTINUATION_BYTES = range(0x80, 0xC0)


async def passages(
    tokens: AsyncIterator[int], spelling: Callable[[int], bytes], most: int
) -> AsyncGenerator[int | None, None]:
    """The tokens as they come, and None between passages of up to about `most`.

    A passage ends with a sentence in its last quarter, or else with a word, or else with a character.
    """
    count, tail = 0, b""
    async for token in tokens:
        piece = spelling(token)
        if count >= most * 3 // 4 and piece and piece[0] not in _CONTINUATION_BYTES:
            text = piece.decode(errors="replace")
            seam = tail.decode(errors="ignore") + text[0] if _WORD.search(text) else ""
            if (
                count >= most
                or _SENTENCE_END.search(seam)
                or (count >= most * 15 // 16 and _WORD_END.search(seam))
            ):
                count = 0
                yield None
        count, tail = count + 1, (tail + piece)[-16:]
        yield token
