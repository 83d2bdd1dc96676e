"""Appends samples to a run's file, which may have been cut off at any byte, and which its user may edit at any time."""

import fcntl
import io
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rowseed import _terminal

from .lines import FORMAT
from .reading import Run
from .samples import Key, Sample

_LINE_START = b'{"format": %d, "id": ' % FORMAT
_PAST_THE_LAST_FIELD = re.compile(rb'"versions": \{[^}]*\}.')
_TRIES = 5


class RunFile:
    """Until `append` is called, no file is made or changed.

    An editor saves what it read some time ago, and often as a new file under the old name. So every line is also kept
    here. Whenever the name no longer leads to the file as it was left, that is read again, and gets back what it lacks.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.lines = path, dict[Key, bytes]()
        self._descriptor: int | None = None
        self._size, self._last = 0, b""  # of the file as it was left, and what follows its last newline
        self._is_cut = False
        if not os.path.lexists(path):
            if not os.access(path.parent, os.W_OK | os.X_OK):
                raise ValueError(f"cannot write {path}: its folder does not exist, or is not writable")
        elif not resume:
            raise ValueError(f"{path} exists: pass --resume to go on with it, or remove it")
        elif not path.is_file():
            raise ValueError(f"cannot resume {path}, which is not a plain file")
        else:
            try:
                run = self._open(0)
            except ValueError:
                self.close()
                raise
            self.lines = {key: run.line(key).rstrip(b"\n") + b"\n" for key in run}

    def samples(self) -> Iterator[Sample]:
        return (Sample.from_line(str(self.path), line) for line in self.lines.values())

    def append(self, samples: list[Sample]) -> None:
        new = {sample.key: sample.to_line() for sample in samples}
        if self._descriptor is None:
            self._open(os.O_CREAT | os.O_EXCL)
        self.lines |= new
        if self._is_as_left():
            self._write(b"".join(new.values()))
            if self._is_as_left():
                return
        try:
            self._restore()
        except (ValueError, OSError) as error:
            saved = self._beside(".saved", b"".join(self.lines.values()))
            raise ValueError(
                f"{self.path} was changed while it was written, and now {error}. "
                f"All {len(self.lines)} samples so far are in {saved}, which --resume can go on with"
            ) from None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self, flags: int) -> Run:
        self.close()
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | flags, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is writing {self.path}") from None
        with open(self._descriptor, "rb", closefd=False) as file:
            data = file.read()
        self._size, self._last = len(data), data[data.rfind(b"\n") + 1 :]
        # Only the start of one of our own lines may go. A line that has all its fields was whole, and has been edited.
        is_ours = self._last.startswith(_LINE_START) or _LINE_START.startswith(self._last)
        self._is_cut = is_ours and not _PAST_THE_LAST_FIELD.search(self._last) and not _is_a_sample(self._last)
        return Run(io.BytesIO(data.removesuffix(self._last) if self._is_cut else data), str(self.path))

    def _is_as_left(self) -> bool:
        assert self._descriptor is not None
        try:
            named = self.path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(named, os.fstat(self._descriptor)) and named.st_size == self._size

    def _restore(self) -> None:
        for _ in range(_TRIES):
            run = self._open(os.O_CREAT)
            for key, sample in run.items():
                if key not in self.lines or Sample.from_line("", self.lines[key]).tokens != sample.tokens:
                    raise ValueError(f"its {key} is not of this run")
            self._write(b"".join(line for key, line in self.lines.items() if key not in run))
            if self._is_as_left():
                return
        raise ValueError("it keeps changing")

    def _write(self, data: bytes) -> None:
        assert self._descriptor is not None
        try:
            if self._last and self._is_cut:
                if not data.startswith(self._last):  # then a user may have written some of it
                    _terminal.tell(f"The last line was cut off. It is now in {self._beside('.cut', self._last)}.")
                self._size -= len(self._last)
                os.ftruncate(self._descriptor, self._size)
            elif self._last:
                data = b"\n" + data
            with open(self._descriptor, "ab", closefd=False) as file:
                file.write(data)
            os.fsync(self._descriptor)
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}. Mend that, and pass --resume") from None
        self._size, self._last = self._size + len(data), b""

    def _beside(self, suffix: str, data: bytes) -> str:
        """Writes a file with a new name: in the run's folder, or if that has gone, in the temporary one."""
        folder = self.path.parent if os.access(self.path.parent, os.W_OK) else None
        with tempfile.NamedTemporaryFile(prefix=f"{self.path.name}.", suffix=suffix, dir=folder, delete=False) as file:
            file.write(data)
        return file.name


def _is_a_sample(line: bytes) -> bool:
    try:
        Sample.from_line("", line)
    except ValueError:
        return False
    return True
