"""Every use of a host's private API, in one file for each host.

Any release of a host may change these, so `tests/hosts/test_internals.py` tries each one. Neither
file imports its host until one of its functions needs it.
"""
