"""Every GPU check and benchmark. Needs no network, FastAPI, pydantic or PyAV."""
