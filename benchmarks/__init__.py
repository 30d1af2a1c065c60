"""Run one from the root of a checkout, as in `python -m benchmarks.peers.against_llama_cpp --help`."""
