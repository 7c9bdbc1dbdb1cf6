"""Latency and throughput on a CPU."""
