"""The layout search: one 0-1 integer program for each mesh axis."""
