"""The microbenchmarks behind `python -m fredholm bench`."""
