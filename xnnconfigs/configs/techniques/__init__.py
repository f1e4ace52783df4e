"""The built-in techniques. They use only what a plugin can."""
