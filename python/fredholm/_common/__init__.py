"""What every part of the package shares: checks, arrays, tiles, cached tables and users' code."""
