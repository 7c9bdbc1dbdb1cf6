"""One folder a model family. No family imports another: `loading` puts them together."""
