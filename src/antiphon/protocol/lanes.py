"""What kind of caller waits for a request."""

import enum


class Lane(enum.Enum):
    LIVE = enum.auto()  # A turn of an open conversation
    USUAL = enum.auto()
    BULK = enum.auto()  # One item of a batch, whose caller waits for all of them
