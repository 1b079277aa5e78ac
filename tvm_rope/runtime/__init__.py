"""Runs plans: arrays and DLPack, the kernel cache, and one launcher per target."""
