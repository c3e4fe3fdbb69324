"""The networks: encoders, decoders and the growing classifier."""
