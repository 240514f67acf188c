"""Standard streams that never interrupt a command: a closed pipe changes neither its work nor its status."""

import io
import os
import sys
from typing import Any, TextIO


class OutputLostError(Exception):
    """Stdout takes no more, and the command's output is its work."""


class _Sink(io.FileIO):
    """After its first failure it discards everything."""

    failure: OSError | None = None
    stops_the_command = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            _discard(self.fileno())  # Also for libraries and child processes, which write there directly.
            if self.stops_the_command:
                raise OutputLostError from error
            return len(data)


_stdout: _Sink | None = None


def protect_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr` for the rest of the process."""
    global _stdout
    # A model may write what the terminal's encoding lacks.
    _stdout, sys.stdout = _reopen(1, sys.stdout, errors="replace")
    _, sys.stderr = _reopen(2, sys.stderr, errors="backslashreplace")


def stop_when_output_is_lost() -> None:
    """Have the write that finds stdout closed or full raise `OutputLostError`."""
    if _stdout:
        _stdout.stops_the_command = True


def finish_stdout() -> OSError | None:
    """Flush stdout, and return why it could not be written. A reader that has seen enough is no failure."""
    assert _stdout
    _stdout.stops_the_command = False
    sys.stdout.flush()
    return None if isinstance(_stdout.failure, ConnectionError) else _stdout.failure


def _reopen(descriptor: int, stream: TextIO | None, errors: str) -> tuple[_Sink, TextIO]:
    if stream is None:  # Closed by `>&-`. The next file to be opened would take its place.
        _discard(descriptor)
    sink = _Sink(descriptor, "w", closefd=False)
    by_line = isinstance(stream, io.TextIOWrapper) and (stream.line_buffering or stream.write_through)
    encoding = stream.encoding if stream else None
    return sink, io.TextIOWrapper(io.BufferedWriter(sink), encoding, errors, line_buffering=by_line)


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null == descriptor:
        os.set_inheritable(descriptor, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
