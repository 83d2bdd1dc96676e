"""The `rowseed` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from rowseed import __version__, _terminal

from . import audit, bench, check, diff, generate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rowseed", description="Seeded sampling for language models: same logits, same token.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"rowseed {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {"check": check, "generate": generate, "audit": audit, "diff": diff, "bench": bench}.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would stop working when a flag is added
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("rowseed: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        _terminal.tell(f'rowseed: error: a file is not UTF-8, at {near!r}. Save it so: in Excel, as "CSV UTF-8"')
        return 2
    except Exception as error:
        explained = isinstance(error, (ValueError, OSError, RuntimeError))
        message = f"{'' if explained else f'{type(error).__name__}: '}{error}"  # which may quote a user's file
        _terminal.tell(f"rowseed: error: {message}")
        return 2
