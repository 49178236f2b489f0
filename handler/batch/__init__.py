"""`/invocations` in a batch transform job: a body of records in, and a line for each out."""
