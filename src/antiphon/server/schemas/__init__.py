"""Request bodies, validated and turned into typed requests."""
