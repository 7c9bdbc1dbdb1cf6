"""Tasks, requests, events, errors and configuration: what every layer may share."""
