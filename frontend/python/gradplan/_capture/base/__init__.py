"""What the capture knows of PyTorch and Python. It keeps no state of any step."""
