"""Random networks against copies that are rewritten faithfully or spoilt at one node. Run `python -m tests.mutation`.

networks.py draws an original. rewrites.py, conversions.py and quantisers.py derive a faithful copy, and faults.py
spoils it. truth.py says what the copy is, mutants.py makes all this follow from a seed, and scoring.py asks nodewise.
"""
