"""A bucket of S3, or of any server that speaks its protocol, as a store."""
