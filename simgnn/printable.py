"""Names from files as plain text."""

import re

# Control characters except tab and newline, bidirectional overrides, the surrogates of undecodable
# file names, and the two code points that XML forbids.
_UNPRINTABLE_PATTERN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_unprintable(text: str) -> str:
    """Replace what a terminal would interpret, or UTF-8 cannot encode, by Python's escapes."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)
