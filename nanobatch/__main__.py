"""python -m nanobatch"""

import sys

from nanobatch.cli import main

sys.exit(main())
