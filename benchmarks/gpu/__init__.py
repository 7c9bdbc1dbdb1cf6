"""Every GPU check and benchmark. Needs no network, no installation, and no web or media library."""
