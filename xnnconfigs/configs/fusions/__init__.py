"""Rewrites that turn a pattern of several ops into a faster one."""
