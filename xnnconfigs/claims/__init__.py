"""The dry run and its verdicts, which the stages share."""
