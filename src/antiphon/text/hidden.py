"""What markdown holds and a reader never sees, taken out one character at a time."""

import re

_MAX_TAG_CHARS = 1000
_MAX_HELD_SPACES = 12

_BLOCK_TAGS = "br|p|div|li|ul|ol|h[1-6]|hr|tr|table|blockquote|pre|details|summary"
_INLINE_TAGS = "a|b|i|u|s|em|strong|span|code|sub|sup|small|mark|del|ins|kbd"
_OTHER_TAGS = "td|th|thead|tbody|img|center|html|head|body|title|section|think"
_ATTRIBUTE = r"""\s+[\w:-]+=(?:"[^"]*"|'[^']*'|[^\s"'>]+)"""
_TAG_SO_FAR = re.compile(
    rf"""</?(?:[a-z][\w-]*+(?:{_ATTRIBUTE})*+\s*(?:/|[\w:-]+(?:=(?:"[^"]*|'[^']*)?)?)?)?|<!-?|<!--[^>]*""",
    re.I,
)
# A bare unknown name, as in List<String> or <filename>, is a word.
_TAG = re.compile(rf"<(?:(?:{_BLOCK_TAGS}|{_INLINE_TAGS}|{_OTHER_TAGS})\s*|/.+|.+/|.+=.+|!--.*)>", re.I)
_BLOCK_TAG = re.compile(rf"</?(?:{_BLOCK_TAGS})\b", re.I)
_INLINE_TAG = re.compile(rf"</?(?:{_INLINE_TAGS})\b", re.I)


class CodeTracker:
    """Follows backticks, to tell whether the next character is code."""

    def __init__(self) -> None:
        self._backticks = 0
        self._in_fence = self._in_span = False

    @property
    def is_open(self) -> bool:
        return self._in_fence ^ (self._backticks >= 3) or self._in_span ^ (0 < self._backticks < 3)

    def push(self, char: str) -> None:
        if char == "`":
            self._backticks += 1
            return
        self._in_fence ^= self._backticks >= 3
        self._in_span = char != "\n" and self._in_span ^ (0 < self._backticks < 3)
        self._backticks = 0


class HiddenTextFilter:
    """Drops HTML tags and link addresses. Text that turns out to be neither is given back."""

    def __init__(self) -> None:
        self._tag = ""
        self._address: list[str] = []
        self._depth = self._spaces = 0
        self._previous = ""
        self._code = CodeTracker()

    def push(self, char: str) -> str:
        previous, self._previous = self._previous, char
        if self._tag:
            return self._continue_tag(char)
        if self._address:
            return self._continue_address(char)
        self._code.push(char)
        if not self._code.is_open:
            if char == "<":
                self._tag = char
                return ""
            if previous + char == "](":
                self._address, self._depth, self._spaces = [char], 1, 0
                return ""
        return char

    def _continue_tag(self, char: str) -> str:
        held, self._tag = self._tag, ""
        if char == ">" and _TAG.fullmatch(held + char):
            return "\n" if _BLOCK_TAG.match(held) else "" if _INLINE_TAG.match(held) else " "
        short = len(held) < _MAX_TAG_CHARS and held.count(" ") < _MAX_HELD_SPACES
        if short and char != "\n" and _TAG_SO_FAR.fullmatch(held + char):
            self._tag = held + char
            return ""
        return held + self.push(char)

    def _continue_address(self, char: str) -> str:
        # Only a quoted title may follow a space.
        is_prose = self._spaces == 1 and self._address[-1] == " " and char not in "\"')"
        self._spaces += char == " "
        self._depth += (char == "(") - (char == ")")
        if is_prose or char == "\n" or self._spaces > _MAX_HELD_SPACES:
            held, self._address = "".join(self._address), []
            return " " + held + self.push(char)
        self._address.append(char)
        if not self._depth:
            self._address = []
        return ""
