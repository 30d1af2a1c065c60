"""The engine's use of the machine: bandwidth, cores and memory."""
