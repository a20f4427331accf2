import threading

from mode.threads import WorkerThread


def faust_has_stopped():
    """Any thread that it left would keep the process from exiting."""
    return not any(isinstance(thread, WorkerThread) for thread in threading.enumerate())
