"""General helpers: argument validation, files, devices and the detection of a user's code."""
