"""The parts of replies that the APIs share: segments, logprobs, usage and the wire encodings."""
