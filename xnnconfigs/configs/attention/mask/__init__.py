"""What an attention mask means."""
