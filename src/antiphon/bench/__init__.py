"""`antiphon bench`: puts load on any OpenAI-compatible server, and times its replies."""
