"""`python -m probing.cli`, for launchers such as torchrun that take a module."""

from probing.cli.app import main

main()
