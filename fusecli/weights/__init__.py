"""Finding, checking, initialising, preparing and saving fusion weights."""
