"""One notebook widget for the loop from a generated word to a tested edit."""
