"""The options and the output of each command. Each imports torch only once it needs it."""
