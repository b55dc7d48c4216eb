"""Settings, published values and named experiments of the two reproduced papers."""
