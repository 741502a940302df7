"""The entry point, which turns every way of ending into a short message and an exit status."""

import sys
import warnings
from collections.abc import Sequence

from ..data.preview import printable
from ..utils.patch import swap
from ..utils.system import is_out_of_memory
from .callbacks import Interrupted, handling
from .options import parse
from .run import Run

_LONGEST_MESSAGE = 3000  # characters


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        with handling(_stop), swap(warnings, "formatwarning", lambda message, *_: f"Warning: {message}\n"):
            Run(parse(argv)).run()
    except Interrupted as stop:
        print(f"\n{stop.message}", file=sys.stderr)
        raise SystemExit(128 + stop.number) from None
    except Exception as error:  # whichever library meets a mistake first, it raises in its own way
        if "--traceback" in argv:
            raise
        raise SystemExit(f"lean-train: {_described(error)}") from None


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
