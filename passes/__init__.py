"""The optimization passes. Like any plugin, they are entry points that use only `autoparallel` and its `pass_api`."""
