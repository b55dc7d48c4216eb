"""An end-to-end demo that needs no dataset and no GPU."""
