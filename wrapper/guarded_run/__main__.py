import sys

from guarded_run.cli.main import main

sys.exit(main())
