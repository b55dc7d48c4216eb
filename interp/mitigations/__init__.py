"""Published methods against hallucination, built from the public edit and decoding interfaces."""
