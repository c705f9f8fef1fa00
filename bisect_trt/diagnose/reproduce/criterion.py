"""What the user's own tolerance or judge says of one run."""

import enum


class Criterion(enum.Enum):
    MET = enum.auto()
    MISSED = enum.auto()
    # The user gave none, or there were no values to show it. Then the noise envelope decides.
    NOT_APPLIED = enum.auto()
