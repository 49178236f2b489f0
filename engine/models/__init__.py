"""The models, each built from the shared layers, and the families that map a config.json to one."""
