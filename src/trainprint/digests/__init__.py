"""The digest: a bit-exact checksum of one tensor that can also locate a changed element."""
