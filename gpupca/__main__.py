"""`python -m gpupca`."""

import sys

from gpupca.cli import main

if __name__ == "__main__":
    sys.exit(main())
