"""Option groups, YAML files and the configuration resolver."""
