import sys

from dunnock.cli.main import main

sys.exit(main())
