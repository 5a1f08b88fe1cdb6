"""model.py's block in C, and the layers that hold their weights for it. Start at kernels.c."""
