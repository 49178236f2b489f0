# Mainstay on one machine with NVIDIA GPUs. For the CPU image, remove `deploy`.
#
#   MAINSTAY_IMAGE=mainstay API_KEY=... docker compose up --wait
services:
  mainstay:
    image: ${MAINSTAY_IMAGE:?name the image}
    command: ["--model-id", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port", "8080"]
    environment:
      API_KEY: ${API_KEY:?choose the key that callers must send}
      HF_TOKEN: ${HF_TOKEN:-}
      MAINSTAY_DRAIN_SECONDS: "25"
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - models:/data
    # NCCL's buffers, with several GPUs. It also works in the default 64 MB, more slowly.
    shm_size: 1g
    # The drain, and the 5 s that the server may take to end after it.
    stop_grace_period: 35s
    # The server heals itself, and exits if it cannot. Docker restarts no container for being unhealthy.
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:8080/ping"]
      # Failures do not count during the download and the load. The first success ends this period.
      start_period: 1h
      interval: 10s
      timeout: 5s
      retries: 3
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  models:
