"""Makes a revision ready to run: virtual environments, package indexes, checkouts and builds."""
