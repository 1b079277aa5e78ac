"""Rules for CPUs. The compiler spreads each `parallel` loop over OpenMP threads."""
