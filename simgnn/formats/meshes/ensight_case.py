"""The case file of an EnSight data set. This module does not import VTK."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from simgnn.errors import InputError

_ENTRY = re.compile(r"^[ \t]*([a-z][a-z ]*?)[ \t]*:(.*)$", re.IGNORECASE | re.MULTILINE)
_FILE_KEY = re.compile(r"model|measured|match|boundary|rigid|.* file|(?!constant).* per .*")
_SECTION_KEYS = {
    "FORMAT": r"\s*type",
    "GEOMETRY": "model|measured|match|boundary|rigid_body|vector_glyphs",
    "VARIABLE": "(constant|scalar|vector|tensor|complex) .*",
    "TIME": r"\s*(time|number|filename|maximum) .*",
    "FILE": r"\s*(file|filename|number) .*",
    "MATERIAL": ".*",
    "SCRIPTS": ".*",
    "BLOCK_CONTINUATION": ".*",
}


def is_case_file(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rb"type:\s*ensight", file.read(2**16), re.IGNORECASE))


def read_entries(path: Path) -> list[tuple[str, list[str]]]:
    """Return the key and the words of each `key: words` line."""
    text = re.sub(r"(?m)^\s*#.*", "", path.read_text(errors="replace"))
    try:
        return [
            (
                " ".join(key.lower().split()),
                shlex.split(value.replace("\\", "/").replace("'", "\\'")),
            )
            for key, value in _ENTRY.findall(text)
        ]
    except ValueError as error:
        raise InputError(f"{path} is not a valid EnSight case file: {error}.") from None


def check_sections(path: Path) -> None:
    """Raise unless each entry is under its heading. Otherwise VTK's parser may loop forever."""
    section, remaining_sections = "", set(_SECTION_KEYS)
    for number, line in enumerate(path.read_text(errors="replace").split("\n"), 1):
        key, has_key, _ = line.lower().partition(":")
        if line.rstrip() in remaining_sections:
            section = line.rstrip()
            remaining_sections.remove(section)
        elif not line.strip() or line.startswith("#"):
            continue
        elif not re.fullmatch(
            _SECTION_KEYS.get(section, "") if has_key else r"[-+\d.e\s]+" * (section == "TIME"),
            key.rstrip(),
        ):
            raise InputError(
                f"Line {number} of {path} is not valid under {section or 'no heading'}."
            )


def find_references(path: Path) -> Iterator[Path]:
    """Yield the geometry and variable files. Each `*` in a name stands for a digit."""
    for key, words in read_entries(path):
        if _FILE_KEY.fullmatch(key):
            for word in words:  # also set numbers and descriptions, which match no file
                file = path.parent / word
                pattern = re.sub(r"[\[?]", r"[\g<0>]", str(file.relative_to(file.anchor)))
                matches = Path(file.anchor).glob(pattern.replace("*", "[0-9]"))
                yield from (match for match in matches if match.is_file())
