"""Audio, pictures and video: fetching, decoding and encoding."""
