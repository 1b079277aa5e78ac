"""Each operator once, as named TIR blocks. Nothing here names a target or binds a thread."""
