"""What is measured, how, and how the results are written down. Nothing here imports torch."""
