"""Appends samples to a run's file, which may have been cut off at any byte."""

import fcntl
import os
from pathlib import Path

from .lines import Id
from .samples import LINE_START, Sample, differences, parse_run


class RunFile:
    """Until `append` is called, no file is made or changed."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.done = path, list[Sample]()
        self._descriptor: int | None = None
        self._whole, self._newline = 0, b""  # the bytes to keep, and what their last line lacks
        if not os.path.lexists(path):
            if not os.access(path.parent, os.W_OK | os.X_OK):
                raise ValueError(f"cannot write {path}: its folder does not exist, or is not writable")
        elif not resume:
            raise ValueError(f"{path} exists: pass --resume to go on with it, or remove it")
        elif not path.is_file():
            raise ValueError(f"cannot resume {path}, which is not a plain file")
        else:
            self._open(0)
            try:
                self._read()
            except ValueError:
                self.close()
                raise

    def _open(self, flags: int) -> int:
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | flags, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise ValueError(f"another process is writing {self.path}") from None
        return self._descriptor

    def _read(self) -> None:
        data = self.path.read_bytes()
        last = data.rpartition(b"\n")[2]
        try:
            self.done = parse_run(data, str(self.path))
            self._whole, self._newline = len(data), b"\n" if last else b""
        except ValueError:
            # Only the start of one of our own lines may go. Any other text is the user's.
            if not (last.startswith(LINE_START) or LINE_START.startswith(last)):
                raise
            self._whole = len(data) - len(last)
            self.done = parse_run(data[: self._whole], str(self.path))

    def keys_among(self, planned: list[Sample]) -> set[tuple[Id, int]]:
        """The keys of the samples that are written, each of which must be one of those that are planned."""
        wanted = {sample.key: sample for sample in planned}
        for sample in self.done:
            if sample.key not in wanted:
                raise ValueError(f"cannot resume {self.path}: it has {sample}, which these prompts and -n do not give")
            names = "run_seed", "model", "revision", "dtype", "max_new_tokens", "stop", "prompt_tokens", "params"
            if found := differences(sample, wanted[sample.key], names):
                raise ValueError(f"cannot resume {self.path}: for {sample}, it and this command have {found[0]}")
        return {sample.key for sample in self.done}

    def append(self, samples: list[Sample]) -> None:
        descriptor = self._open(os.O_CREAT | os.O_EXCL) if self._descriptor is None else self._descriptor
        data = self._newline + b"".join(sample.to_line() for sample in samples)
        try:
            os.ftruncate(descriptor, self._whole)
            with open(descriptor, "ab", closefd=False) as file:
                file.write(data)
            os.fsync(descriptor)
        except OSError as error:
            raise OSError(f"cannot write {self.path}: {error.strerror}. Mend that, and pass --resume") from None
        self._whole, self._newline = self._whole + len(data), b""

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
