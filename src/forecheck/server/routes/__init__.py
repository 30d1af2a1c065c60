"""What each protocol reads and writes."""
