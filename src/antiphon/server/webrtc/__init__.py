"""Realtime conversations over WebRTC."""
