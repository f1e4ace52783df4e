"""The vocabulary that all other layers share. Nothing here knows about graphs."""
