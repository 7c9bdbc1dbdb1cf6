"""Requests, parts, events, errors and configuration: what every layer may share."""
