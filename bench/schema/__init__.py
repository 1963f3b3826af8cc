"""The records that are stored or sent to workers, and their serialized names."""
