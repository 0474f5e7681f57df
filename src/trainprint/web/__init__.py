"""The pages that the server shows. They only read the store."""
