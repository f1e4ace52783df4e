"""What all tasks that generate text share: the cache, the step, and the walk that checks it."""
