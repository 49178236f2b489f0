"""Metrics, timings, traces and each request's log line."""
