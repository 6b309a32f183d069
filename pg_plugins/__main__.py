import sys

from pg_plugins.cli import main

sys.exit(main())
