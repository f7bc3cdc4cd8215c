"""Runs a function in a forked process, because some ONNX Runtime kernels crash on an empty tensor."""

import faulthandler
import os
import pickle
import signal
import warnings

_TIMEOUT_SECONDS = 5


def map_in_child(function, items):
    """Return `function(item)` for each of `items`, or None where it raises, hangs or crashes."""
    results = []
    while len(results) < len(items):
        results += _run_until_crash(function, items[len(results) :])
        if len(results) < len(items):
            results.append(None)
    return results


def _run_until_crash(function, items):
    read_descriptor, write_descriptor = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about other threads, which the child doesn't need
        child = os.fork()
    if not child:
        try:
            _serve(function, items, write_descriptor)
        finally:
            os._exit(0)
    os.close(write_descriptor)
    results = []
    with open(read_descriptor, "rb") as pipe:
        while pipe.peek(1):
            results.append(pickle.load(pipe))
    os.waitpid(child, 0)
    return results


def _serve(function, items, write_descriptor):
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with open(write_descriptor, "wb") as pipe:
        for item in items:
            signal.alarm(_TIMEOUT_SECONDS)
            try:
                result = function(item)
            except Exception:
                result = None
            pipe.write(pickle.dumps(result))
            pipe.flush()
