"""Long runs: the result cache, its keys, and distributed execution."""
