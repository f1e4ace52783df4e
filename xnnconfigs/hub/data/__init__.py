"""Reads text, pictures and sound, and turns them into a model's inputs."""
