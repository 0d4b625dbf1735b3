"""For commands whose output is only a log: a full disk or a closed pipe under it costs lines, and no work."""

import io
import os
import sys
from contextlib import suppress
from typing import Any


class _Lossy(io.FileIO):
    """Drops what cannot be written, and takes up again when it can."""

    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # None, from a full pipe that does not block.
        except OSError as error:
            if self.fileno() == 1 and not self.has_failed:
                self.has_failed = True
                warning = f"warning: standard output cannot be written: {error.strerror}. The work goes on.\n"
                with suppress(OSError):  # Not through `sys.stderr`, which a progress bar leads back to this file.
                    os.write(2, warning.encode())
            return len(data)


def tolerate_lost_output() -> None:
    """For the rest of the process. A stream that a caller has replaced stays as it is."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            file = io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))
