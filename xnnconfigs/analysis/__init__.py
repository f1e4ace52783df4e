"""Questions about a graph that several rewrites and stages ask. No part of the public API."""
