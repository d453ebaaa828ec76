"""A report made searchable, with the way back from a match to the line that shows it."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_BOX = re.compile("[\u2500-\u257f]+")
_MARKDOWN = re.compile(r"\*\*+|`+|\\(?=[_*\[\]<>])|\\n(?=[ A-Z])")
_PREFIX = re.compile(
    r"(?:> ?(?!>>)){1,4}|[\w.-]{1,40}[-_]\d{1,3} {1,20}\| |\[rank\d{1,4}\]: |#\d{1,3} \d{1,5}\.\d{1,3} "
)
_EVIDENCE = 240
_NARROWEST_TERMINAL = 60


@dataclass(frozen=True)
class Paste:
    """`text` has single spaces and no empty lines. `flat` is the same, place for place, in lower case on one line."""

    text: str
    flat: str
    _starts: list[int]
    _numbers: list[int]
    _written: list[str]

    @classmethod
    def of(cls, plain: str) -> "Paste":
        lines, starts, numbers, length = [], [], [], 0
        written = plain.split("\n")
        for number, line, continued in _unwrapped(written):
            starts.append(length)
            numbers.append(number)
            lines.append(line if continued else f"{line}\n")
            length += len(lines[-1])
        # U+0130 is the one letter that grows in lower case.
        text = "".join(lines).replace("\u0130", "I")
        return cls(text, text.lower().replace("\n", " "), starts, numbers, written)

    def number_at(self, place: int) -> int:
        return self._numbers[bisect_right(self._starts, place) - 1]

    def evidence_at(self, start: int, end: int) -> str:
        """The line as it was written, unless it is very long, wrapped or boxed."""
        line, written = self.line_at(start, end), self._written[self.number_at(start) - 1].strip()
        return written if len(line) <= len(written) <= 2 * _EVIDENCE and not _BOX.search(written) else line

    def line_at(self, start: int, end: int, reach: int = _EVIDENCE) -> str:
        """The line around a match; of a very long one, the part around the match."""
        low, high = max(0, start - reach), end + reach
        before, after = self.text[low:start].rpartition("\n"), self.text[end:high].partition("\n")
        head = before[2] if before[1] or low == 0 else f"...{before[2][-reach // 3 :]}"
        tail = after[0] if after[1] or high >= len(self.text) else f"{after[0][: reach // 2]}..."
        return f"{head}{self.text[start:end]}{tail}".replace("\n", " ").strip()


def patterns(*texts: str) -> list[re.Pattern[str]]:
    """ASCII, so that a word ends where Chinese text begins."""
    return [re.compile(text, re.ASCII) for text in texts]


def _unwrapped(lines: list[str]) -> Iterator[tuple[int, str, bool]]:
    """Each line's number, its words, and whether a terminal cut it short at its right edge."""
    edges = _edges(lines)
    for number, line in enumerate(lines, 1):
        full = len(line) in edges and not line.endswith((" ", "|", "+")) and not _BOX.match(line[-1])
        continued = full and number < len(lines) and lines[number][:1].strip() != ""
        if prefix := _PREFIX.match(line):
            line = line[prefix.end() :]
        if words := " ".join(_MARKDOWN.sub(_unmarked, _BOX.sub(" ", line)).split()):
            yield number, words.replace(" : ", ": "), continued


def _unmarked(mark: re.Match[str]) -> str:
    return " " if mark[0] == "\\n" else ""


def _edges(lines: list[str]) -> set[int]:
    """A box is as wide as its terminal. Without one, several lines that share the greatest length betray it."""
    edges = {len(line.rstrip()) for line in lines if line.startswith(("╭", "╰", "┌", "└"))}
    lengths = Counter(map(len, lines))
    if lengths[max(lengths)] > 1 or max(lengths) in (80, 120):
        edges.add(max(lengths))
    return {edge for edge in edges if edge >= _NARROWEST_TERMINAL}
