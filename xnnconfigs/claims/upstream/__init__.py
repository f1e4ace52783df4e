"""Asks ExecuTorch's own configs and visitors about nodes."""
