"""One folder a family. Its `__init__` gives its `ROLE` and `KINDS`, and its `model` is as a plug-in's."""
