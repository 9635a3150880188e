"""Where shards lie: local and remote folders, and the cache for the remote ones."""
