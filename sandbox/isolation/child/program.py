"""A worker that turns into another program, and speaks through its channel from then on."""

import os
import signal

from sandbox.isolation.child import worker

STARTING = b"!"
ERRORS = "standard-error"  # a file in the scratch folder


class Launcher:
    def prepare(self) -> None:
        pass

    def dummy(self) -> object:
        return lambda *_: None

    def __call__(self, argv: list[str], info: object) -> None:
        errors = os.open(os.path.join(os.environ["TMPDIR"], ERRORS), os.O_WRONLY | os.O_CREAT)
        for source, target in ((worker.own_channel, 0), (worker.own_channel, 1), (errors, 2)):
            os.dup2(source, target)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.write(1, STARTING)
        try:
            os.execvp(argv[0], argv)  # nosec B606  # the policy's own command
        except OSError as error:
            os.write(2, f"{argv[0]}: {error.strerror}".encode())
        os._exit(127)
