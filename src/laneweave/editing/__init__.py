"""A person's edits of a map: finding them in an edited export, and applying them to later versions of the map."""
