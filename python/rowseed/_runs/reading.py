"""Reads a run of any size. Only an index stays in memory, and each sample is read when it is needed."""

import codecs
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from .samples import Key, Sample


class Run(Mapping[Key, Sample]):
    """The samples of a file, in its order. Each line is checked at the start, and `visit` then sees its sample."""

    def __init__(self, file: IO[bytes], name: str, visit: Callable[[Sample], object] = lambda sample: None) -> None:
        self._file, self.name = file, name
        self._places: dict[Key, tuple[int, int]] = {}  # the line's number, and its first byte
        start = 0
        for number, line in enumerate(file, 1):
            if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise ValueError(f"{name} was saved as UTF-16: save it as UTF-8, which a run has to be")
            if line.removeprefix(codecs.BOM_UTF8).strip():
                sample = Sample.from_line(f"line {number} of {name}", line)
                if (first := self._places.setdefault(sample.key, (number, start))[0]) != number:
                    raise ValueError(f"line {number} of {name} repeats {sample}, of line {first}")
                visit(sample)
            start += len(line)

    def line(self, key: Key) -> bytes:
        self._file.seek(self._places[key][1])
        return self._file.readline()

    def __getitem__(self, key: Key) -> Sample:
        sample = Sample.from_line(f"line {self._places[key][0]} of {self.name}", self.line(key))
        if sample.key != key:
            raise ValueError(f"{self.name} was changed while it was read")
        return sample

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[Key]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@contextlib.contextmanager
def open_run(path: Path, visit: Callable[[Sample], object] = lambda sample: None) -> Iterator[Run]:
    with contextlib.ExitStack() as files:
        file: IO[bytes] = files.enter_context(path.open("rb"))
        if not file.seekable():  # a pipe can be read only once
            pipe, file = file, files.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        if not (run := Run(file, str(path), visit)):
            raise ValueError(f"{path} has no samples")
        yield run
