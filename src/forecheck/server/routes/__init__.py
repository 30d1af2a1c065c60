"""What each of the generating routes reads and writes."""
