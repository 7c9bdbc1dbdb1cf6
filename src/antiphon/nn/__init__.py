"""Networks that several model families share, written once against `kernels.ops`."""
