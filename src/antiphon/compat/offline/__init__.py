"""The Python API: the same worker as the server, with no HTTP."""
