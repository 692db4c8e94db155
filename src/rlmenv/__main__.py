"""`python -m rlmenv`."""

from rlmenv.cli.main import main

main()
