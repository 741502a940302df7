"""The entry point, which turns every way of ending into a short message and an exit status."""

import os
import sys
import warnings
from collections.abc import Sequence

from ..data.preview import printable
from ..utils.distributed import first_error
from ..utils.patch import swap
from ..utils.system import is_out_of_memory
from .callbacks import Interrupted, handling
from .options import parse
from .processes import Failure, launch, processes_to_start
from .run import Run

_LONGEST_MESSAGE = 3000  # characters


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    failure = Failure()
    failure.watch()
    try:
        with handling(_stop), swap(warnings, "formatwarning", lambda message, *_: f"Warning: {message}\n"):
            _run(argv)
    except Interrupted as stop:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"\n{stop.message}", file=sys.stderr)
        raise SystemExit(128 + stop.number) from None
    except Exception as error:  # whichever library meets a mistake first, it raises in its own way
        if not failure.claim():
            raise SystemExit(1) from None
        if "--traceback" in argv:
            raise
        raise SystemExit(f"lean-train: {_described(first_error(error))}") from None


def _run(argv: Sequence[str]) -> None:
    settings = parse(argv)
    if (count := processes_to_start(settings)) == 1:
        Run(settings).run()
    elif status := launch(argv, count):
        raise SystemExit(status)


def _stop(number: int, frame: object) -> None:
    raise Interrupted(number, "Stopped. The same command goes on from the last checkpoint, if there is one.")


def _described(error: Exception) -> str:
    text = "\n".join(map(printable, str(error).strip()[:_LONGEST_MESSAGE].splitlines()))
    if is_out_of_memory(error):
        return f"{text}\nTry --load_in_4bit, a lower --max_length, or a smaller model."
    if not isinstance(error, ValueError | OSError | ImportError):
        return f"{type(error).__name__}: {text}\nAdd --traceback to see where it happened."
    if "columns=" in text:
        return f"{text}\nOn the command line, write that as in --columns prompt=title,body completion=answer."
    return text


if __name__ == "__main__":
    main()
