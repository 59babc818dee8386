"""The program that `Trials` runs. Nothing imports it, or Python would warn as it starts."""

import resource
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from vlm.errors import VLMError


def _serve(connection: Connection) -> None:
    """Run each piece of work that comes, and answer once that has ended, well or badly."""
    while True:
        connection.send(None)
        work = connection.recv()
        try:
            work()
        except VLMError:
            pass  # the job meets the same error, and makes a row of it
        except Exception:
            traceback.print_exc()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(EOFError, OSError):  # the job has ended
        _serve(Connection(int(sys.argv[1])))
