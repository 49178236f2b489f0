"""Reads and changes what is in the AWS account."""
