"""A plant's log: from a table as people save it to sequences of evenly spaced rows."""
