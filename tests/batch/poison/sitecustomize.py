"""Makes certain pictures fatal in any process that has this folder on its path.

One that is 84 pixels high crashes the decoder, and one that is 112 high kills the worker.
"""

import resource
import signal
import sys


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)  # in this thread, which os.kill could leave running on


if "vlm.runtime" in sys.orig_argv:
    from vlm.wire import Channel, Submit

    receive = Channel.receive

    def receive_or_die(self):
        message = receive(self)
        items = message.request.prompt.items if isinstance(message, Submit) else ()
        if any(item.grid[1] == 112 // 14 for item in items):
            crash()
        return message

    Channel.receive = receive_or_die
else:
    from PIL.BmpImagePlugin import BmpImageFile

    load = BmpImageFile.load
    BmpImageFile.load = lambda self: crash() if self.height == 84 else load(self)
