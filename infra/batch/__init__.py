"""`mainstay batch`: answers a file of requests, in a SageMaker transform job or at a URL."""
