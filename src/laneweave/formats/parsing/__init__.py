"""Building blocks of all readers: limits, error locations, JSON and pickle decoding, and pose arrays."""
