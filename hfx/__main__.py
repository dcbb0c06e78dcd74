"""`python -m hfx`, which is the same as the `hfx` command."""

from hfx.cli import main

if __name__ == "__main__":
    main()
