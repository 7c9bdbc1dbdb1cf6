"""Any Transcribe, any Generate and any Speak, served as one model that hears and speaks."""
