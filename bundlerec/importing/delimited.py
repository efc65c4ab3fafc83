"""Delimited text: finding its header, and a copy of its rows in which every quotation mark is regular."""

import csv
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, NamedTuple

from bundlerec.errors import UserError

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES, LONGEST_HEADER = 50, 2**16
CHUNK, LONGEST_ROW = 2**20, 2**21


class Header(NamedTuple):
    names: list[str]
    separator: str
    lines: int  # how many it takes, with those above it
    roles: int  # how many of the required columns it has
    rest: str  # what was read beyond it


def find_header(stream: IO[str], count_roles: Callable[[Sequence[str]], int]) -> Header:
    """Of the rows that any separator gives, the first that has most of the columns needed."""
    lines = [stream.readline(LONGEST_HEADER) for _ in range(HEADER_WITHIN_LINES)]
    if "\0" in lines[0]:
        raise UnicodeError
    guesses = []
    for separator in SEPARATORS:
        rows = csv.reader(lines, delimiter=separator)
        for names in rows:
            guesses.append(Header(names or [""], separator, rows.line_num, count_roles(names), ""))
            if guesses[-1].roles == 2:
                break
    best = max(guesses, key=lambda guess: (guess.roles, len(guess.names) > 1, -guess.lines))
    return best._replace(rest="".join(lines[best.lines :]))


class Rows:
    """The text after the header, in chunks.

    Many exporters never quote, so `"Sunrise mug` is a whole title. A CSV reader would let it swallow the
    rows up to the next mark. Such a line is quoted here, if it has exactly the header's number of cells.
    """

    def __init__(self, source: str, stream: IO[str], header: Header, id_indices: Collection[int]) -> None:
        self._source, self._stream, self._header, self._id_indices = source, stream, header, id_indices
        self.has_line_breaks = False  # inside cells
        mark = re.escape(header.separator)

        def row(within_quotes: str) -> str:
            cell = rf'(?: *"{within_quotes}*+(?:""{within_quotes}*+)*+" *+|(?! *")[^{mark}\n]*+)'
            return rf"{cell}(?:{mark}{cell})*+\n"

        self._plain_lines = re.compile("(?:" + row(r'[^"\n]') + ")*+")
        self._row = re.compile(row('[^"]'))

    def _read(self) -> str:
        text = self._stream.read(CHUNK) + self._stream.readline(LONGEST_ROW)
        return text if text.endswith("\n") or not text else text + "\n"

    def _is_whole_row(self, line: str) -> bool:
        return line.count(self._header.separator) >= len(self._header.names) - 1

    def _requoted(self, line: str, number: int) -> str:
        cells = line.removesuffix("\n").split(self._header.separator)
        for index, cell in enumerate(cells):
            if not self._plain_lines.fullmatch(cell + "\n"):
                if len(cells) != len(self._header.names) or index in self._id_indices:
                    raise UserError(
                        f"cannot read {self._source}: on line {number:,} a quotation mark opens a cell "
                        "and is not closed at its end"
                    )
                cells[index] = '"' + cell.replace('"', '""') + '"'
        return self._header.separator.join(cells) + "\n"

    def __iter__(self) -> Iterator[str]:
        rest = self._header.rest + ("" if self._header.rest.endswith("\n") else self._stream.readline())
        text, number = rest + "\n" * (not rest.endswith("\n")), self._header.lines + 1
        while text:
            start = 0
            while start < len(text):
                end = self._plain_lines.match(text, start).end() if '"' in text else len(text)  # type: ignore[union-attr]
                if end > start:
                    piece = text[start:end]
                else:
                    row = self._row.match(text, start)
                    while not row and len(text) - start < LONGEST_ROW and (more := self._read()):
                        text, start = text[start:] + more, 0
                        row = self._row.match(text)
                    if row and not all(map(self._is_whole_row, filter(None, row[0].split("\n")))):
                        end, piece, self.has_line_breaks = row.end(), row[0], True
                    else:
                        end = text.index("\n", start) + 1
                        piece = self._requoted(text[start:end], number)
                yield piece
                start, number = end, number + piece.count("\n")
            text = self._read()
