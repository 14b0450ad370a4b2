# Adds a worker on the host's first NVIDIA GPU. The host needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up -d

services:
  # A GPU is fastest when it shares no step, and `auto` finds that out.
  coordinator:
    command: ${RECIPE:-} ${JOB_FLAGS:-} --spread auto

  gpu-worker:
    extends: { file: docker-compose.yml, service: worker }
    command: worker --device cuda --name gpu
    environment:
      # The driver compiles the kernels at the first start, and keeps them here.
      CUDA_CACHE_PATH: /state/kernels
    volumes:
      - gpu-cache:/state
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  gpu-cache:
