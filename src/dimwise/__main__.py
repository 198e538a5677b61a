"""Runs the command line as `python -m dimwise`."""

from dimwise.cli.main import main

raise SystemExit(main())
