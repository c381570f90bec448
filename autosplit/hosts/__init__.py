"""Support for the hosts, text-generation-webui and TabbyAPI: the launcher, the hook, and their settings files."""
