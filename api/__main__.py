"""`python -m vlm_api` is the `vlm` command."""

import sys

from vlm_api.cli import main

sys.exit(main())
