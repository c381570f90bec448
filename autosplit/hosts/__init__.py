"""text-generation-webui and TabbyAPI: the launcher, the hook that it starts them with, and their settings files."""
