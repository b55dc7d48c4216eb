"""Plot result tables with matplotlib."""
