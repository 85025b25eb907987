import sys

from slabwatch.cli import main

sys.exit(main())
