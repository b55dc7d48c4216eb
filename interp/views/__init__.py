"""HTML views of results, for notebooks and standalone files."""
