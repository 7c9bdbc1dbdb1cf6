"""Parts of the GPU command that go wrong in every way. They import nothing slow."""

import os
import signal
import threading


def holds(trial):
    trial.check("it", True)


def raises(trial):
    with trial.step("first"):
        raise ValueError("no\ngood")
    trial.figure("second", 2.0, "ms")


def crashes(trial):
    trial.figure("before", 1.0)
    os.kill(os.getpid(), signal.SIGKILL)


def leaves(trial):
    trial.check("before", True)
    os._exit(0)


def hangs(trial):
    threading.Event().wait()


def says_nothing(trial):
    pass


def measures_nan(trial):
    trial.figure("it", float("nan"))


def lacks_a_library(trial):
    import no_such_library  # noqa: F401


def lacks_a_module_of_ours(trial):
    import benchmarks.gone  # noqa: F401
