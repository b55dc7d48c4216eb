"""Read and write images, labels and caption files. This package does not import torch."""
