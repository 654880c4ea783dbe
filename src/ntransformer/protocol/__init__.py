"""The APIs' requests and responses: thin dialects over the engine's one chat request."""
