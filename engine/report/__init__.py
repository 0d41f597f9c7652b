"""The report, and how evidence becomes a verdict. Imports no NumPy, since the front end reads it."""
