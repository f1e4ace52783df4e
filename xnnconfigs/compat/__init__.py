"""Each private name of, and each trick played on, torch and ExecuTorch.

tests/compat has a contract test for each, which fails on a release that breaks it.
"""
