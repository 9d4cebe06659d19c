"""Everything that is kept: records in Redis, files in the artifact store."""
