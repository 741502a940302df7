"""Running `lean-train` as one process for each GPU, and ending all of them with the one error that came first."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

from ..utils.patch import swap_item
from .callbacks import handling
from .options import Settings

_POLL_SECONDS = 0.25
_FAILED = "lean-train-has-failed"


def processes_to_start(settings: Settings) -> int:
    """It is 1 for a process that a launcher has started."""
    if "LOCAL_RANK" in os.environ:
        return 1
    cards = 0 if settings.training.get("use_cpu") else torch.cuda.device_count()
    wanted = settings.options.processes or max(cards, 1)
    if 0 < cards < wanted:
        raise ValueError(f"--processes is {wanted}, but each needs a GPU, and there are {cards}. Give fewer.")
    return wanted


def launch(argv: Sequence[str], count: int) -> int:
    """Start them as `torchrun --standalone` does, and give the exit status."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(swap_item(os.environ, "OMP_NUM_THREADS", threads))
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.ERROR)  # the launcher's own account of a failure
        stack.enter_context(handling(_Relay()))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            logs_specs=DefaultLogsSpecs(folder),
            run_id="lean-train",
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle="SIGHUP,SIGQUIT",  # it would allow a checkpoint only 30 seconds
        )
        flags = [each.replace("$", "$$") for each in argv]  # it reads them as templates
        try:
            elastic_launch(config, sys.executable)("-u", "-m", __package__, *flags)
        except ChildFailedError as error:
            if any(Path(folder).rglob(_FAILED)):
                return 1
            status = error.get_first_failure()[1].exitcode
            if status < 0:
                print(f"lean-train: a process was ended by {signal.Signals(-status).name}.", file=sys.stderr)
            return status if status > 0 else 128 - status
    return 0


class _Relay:
    """Hands a signal on to the ranks. A second Ctrl-C ends them at once."""

    def __init__(self) -> None:
        self.number = 0

    def __call__(self, number: int, frame: object) -> None:
        is_second, self.number = self.number == number == signal.SIGINT, number
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL if is_second else number)


class Failure:
    """A file that the machine's first rank to fail makes. It lies among the launcher's logs of this attempt."""

    def __init__(self) -> None:
        own = os.environ.get("TORCHELASTIC_ERROR_FILE")
        self.file = Path(own).parents[1] / _FAILED if own else None
        self.is_own = False

    def claim(self) -> bool:
        """Whether this rank is the first, and so the one to show its error."""
        self.is_own = True
        try:
            if self.file is not None:
                self.file.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def watch(self) -> None:
        """A rank that waits for the failed one in a collective handles no signal, so a thread ends it."""
        if self.file is not None:
            threading.Thread(target=self._end_with_the_others, args=[self.file], daemon=True).start()

    def _end_with_the_others(self, file: Path) -> None:
        while not file.exists():
            time.sleep(_POLL_SECONDS)
        time.sleep(_POLL_SECONDS)
        if not self.is_own:
            os.kill(os.getpid(), signal.SIGKILL)
