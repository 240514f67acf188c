"""Engines in production: OpenAI's HTTP API, and replicas on Ray."""
