# Adds a worker on the host's first NVIDIA GPU. The host needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up -d

services:
  gpu-worker:
    extends: { file: docker-compose.yml, service: worker }
    command: worker --device cuda --threads 1 --name gpu
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
