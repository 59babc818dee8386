"""The worker's entry: `python -m vlm.runtime FD LOG_LEVEL`. FD is its end of the socket."""

import logging
import os
import signal
import socket
import sys
from queue import SimpleQueue
from threading import Thread
from typing import Any

from vlm import host, logs
from vlm.wire import Channel, Photo, ToWorker


def listen(channel: Channel[ToWorker], inbox: SimpleQueue[Any], photos: SimpleQueue[Any]) -> None:
    """Ends the process the moment that the front is gone, whatever it is doing."""
    try:
        while True:
            message = channel.receive()
            (photos if isinstance(message, Photo) else inbox).put(message)
            del message  # or its pixels would stay until the next one comes
    except EOFError:
        os._exit(0)
    except BaseException:
        logging.exception("the worker could not read a message")
        os._exit(1)


def leave_stopping_to_the_front() -> None:
    """systemd sends SIGTERM to all of a service's processes, and the front needs us to drain."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def main() -> None:
    """Run a worker process, on the socket that the front handed down."""
    leave_stopping_to_the_front()
    logs.configure(int(sys.argv[2]))
    channel: Channel[ToWorker] = Channel(socket.socket(fileno=int(sys.argv[1])), ToWorker)
    inbox, photos = SimpleQueue[Any](), SimpleQueue[Photo]()
    Thread(target=listen, args=(channel, inbox, photos), daemon=True).start()

    with host.importing():
        from vlm.runtime.worker import run  # torch takes seconds to import, so listen first

    try:
        run(channel, inbox, photos)
    except ConnectionError:
        os._exit(0)


if __name__ == "__main__":
    main()
