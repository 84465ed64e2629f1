"""`python scripts/launch.py FILE [ARGS]` is `headrace run FILE [ARGS]`."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # this folder, whose modules would hide libraries of the same names

    from headrace.scripts.cli import main

    main(["run", *sys.argv[1:]], prog_name="headrace")
