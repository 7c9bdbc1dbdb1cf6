"""vLLM-Omni's flags and deploy files, as our own flags. The command and the Python API share it."""
