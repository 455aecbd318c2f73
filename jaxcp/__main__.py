"""`python -m jaxcp` is the `jaxcp` command."""

from jaxcp.cli import main

main()
