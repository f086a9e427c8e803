"""How the process ends. A failure is told once, and ends the job promptly."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

from stillhouse import console
from stillhouse.engine.signals import received
from stillhouse.errors import Failure, first_line

# Most failures strike every rank. The others wait this long for rank 0 to tell it, and for the launcher to end them.
SECONDS_FOR_RANK_0 = 5
# torchrun prints a traceback if a signal comes while it logs another, so its ranks take turns.
SECONDS_BETWEEN_SIGNALS = 1
LAUNCHERS = ("accelerate", "stillhouse.commands.launch")
LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


@contextmanager
def reporting_failures() -> Iterator[None]:
    rank = f"rank {os.environ.get('RANK', 0)}: " if int(os.environ.get("WORLD_SIZE", 1)) > 1 else ""
    try:
        yield
    except SystemExit as leaving:
        if leaving.code:
            raise
        leave_process_group()
    except Failure as error:
        if not console.is_main():
            time.sleep(SECONDS_FOR_RANK_0)
        trace = traceback.format_exc() if os.environ.get("STILLHOUSE_DEBUG") else ""
        speaker = "" if console.is_main() else rank
        _leave(f"{trace}error: {speaker}{error}", error.status)
    except OSError as error:
        _leave(traceback.format_exc() if os.environ.get("STILLHOUSE_DEBUG") else f"error: {rank}{error}", 1)
    except Exception as error:
        if any(sign in str(error) for sign in LOST_PEER):
            _leave(f"{rank}stopping, because another rank has failed", 1)
        _leave(f"{traceback.format_exc()}error: {rank}{type(error).__name__}: {first_line(error)}", 1)


@contextmanager
def ending_by_signal() -> Iterator[None]:
    """After a signal, ends the process as that signal would have, so that a shell's loop stops too."""
    try:
        yield
    except SystemExit as leaving:
        if leaving.code == 128 + signal.SIGINT:  # what the command line's parser makes of Ctrl-C
            received.append(signal.SIGINT)
        elif leaving.code:
            raise
    except KeyboardInterrupt:  # it came after the command had ended
        received.append(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a launcher passes one rank's on to the others, as they leave
    if not received:
        return
    sys.stdout.flush()
    if launcher := _launcher():  # it would print a traceback for a worker's signal, and ends quietly on its own
        if "LOCAL_RANK" in os.environ:
            time.sleep(SECONDS_BETWEEN_SIGNALS * (1 + int(os.environ["LOCAL_RANK"])))
        os.kill(launcher, received[0])
    elif received[0] == signal.SIGINT:
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt  # Python cleans up, and then ends by the signal
    else:
        signal.raise_signal(received[0])


def _launcher() -> int | None:
    """The process id of the `accelerate launch` that started this one, if it still runs."""
    with suppress(psutil.Error):
        parent = psutil.Process().parent()
        if console.under_launcher() and parent and any(name in " ".join(parent.cmdline()) for name in LAUNCHERS):
            return parent.pid
    return None


def leave_process_group() -> None:
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


def _leave(message: str, status: int) -> NoReturn:
    # The single-process launcher prints what it reads from stderr a second time, inside its own traceback.
    stream = sys.stdout if console.under_launcher() and "LOCAL_RANK" not in os.environ else sys.stderr
    with suppress(OSError):
        sys.stdout.flush()
        print(console.printable(message), file=stream, flush=True)
    if "LOCAL_RANK" in os.environ:
        os._exit(status)  # an orderly exit would wait for ranks that are waiting for this one
    sys.exit(status)
