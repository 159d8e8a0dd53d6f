"""Random edits of a file's bytes."""

import re

TOKENS = (
    b"", b"0", b"-1", b"1e308", b"1e-320", b"nan", b"inf", b"999999999999", b",", b";", b"\t", b" ",
    b"\n", b'"', b"\0", b"\xff", b"x", b"z", b"id", b"type", b"time", b"/", b".", b"pp", b"1,5",
    b"ITEM: ATOMS", b"xs", b"null", b"[]", b"\xff\xff\xff\x7f",
)  # fmt: skip


def mutate_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1) // rng.choice([1, 1, 10])
        stop, strategy = start + rng.choice([0, 1, 1, 4, 40]), rng.randrange(6)
        if strategy < 2 and (tokens := list(re.finditer(rb"[\w.+-]+", data))):
            start, stop = tokens[rng.randrange(len(tokens)) // rng.choice([1, 10])].span()
        source_offset = rng.randrange(len(data) + 1)
        replacement = rng.choice(
            [rng.choice(TOKENS), data[source_offset : source_offset + stop - start]]
        )
        replacement = rng.randbytes(stop - start) if strategy == 2 else replacement
        data = (
            data[:start]
            if strategy == 3 and rng.random() < 0.2
            else data[:start] + replacement + data[stop:]
        )
    return data
