"""`python -m torchrl` is the `torchrl` command."""

from torchrl.cli import main

raise SystemExit(main())
