"""A worker process: it serves its parent over standard input and output, and ends with them."""

import os
import threading
import traceback

from trt_skin.workers.channel import GREETING, Channel

_GRACE = 0.5  # seconds to finish the file that is being written


def _serve(channel: Channel) -> None:
    from trt_skin.workers.child import serve

    serve(channel)


def _die(failure: threading.ExceptHookArgs) -> None:
    """The parent would wait for ever for a thread that has failed."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    """The heavy imports are on another thread, so this one notices the parent's end at once."""
    threading.excepthook = _die
    with open(os.dup(0), "rb") as incoming, open(os.dup(1), "wb") as outgoing:
        with open(os.devnull, "r+b") as nothing:  # so that no library reads or prints in the pipes
            for descriptor in (0, 1):
                os.dup2(nothing.fileno(), descriptor)
        try:
            outgoing.write(GREETING)
            channel = Channel(incoming, outgoing)
            serving = threading.Thread(target=_serve, args=(channel,), daemon=True)
            serving.start()
            channel.deliver()
            serving.join(_GRACE)
        finally:
            os._exit(0)


if __name__ == "__main__":
    main()
