"""The long runs on other runtimes, for `make soak`."""
