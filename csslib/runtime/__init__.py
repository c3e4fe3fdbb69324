"""Where and how fast things are computed: devices, processes, compiling, caches and progress."""
