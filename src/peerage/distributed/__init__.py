"""Tables sharded by columns across processes. Nothing is imported here: DTensor is slow to import."""
