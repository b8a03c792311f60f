"""`python -m gpumodel` is the `gpumodel` command."""

from gpumodel.cli import main

raise SystemExit(main())
