# A coordinator and two workers. The settings are in .env.

x-service: &service
  build: .
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  # SELinux would deny the user's own files. Mounting them with `:z` would instead relabel them for
  # good, and for every container, whichever folder DATA names.
  security_opt: [label=disable]
  logging:
    driver: json-file
    options: { max-size: 5m, max-file: "2" }

services:
  coordinator:
    <<: *service
    # A shell adds the flags for the user's own files, since Compose 1.29 has no "if set". The status
    # does without the token only while the ports are published on loopback alone. The batches of
    # `scalable` suit MNIST, and may be larger than all of the user's own data.
    entrypoint:
      - sh
      - -c
      - |
        [ "$$OPEN_TO" ] || export LOCKSTEP_OPEN_STATUS=true
        [ "$$DATA" ] || export LOCKSTEP_DEFAULT_RECIPE=scalable
        exec lockstep coordinator $${RECIPE_FILE:+/own/recipe.toml} $${DATA:+--data /own/data} "$$@"
      - sh
    command: ${RECIPE:-} ${JOB_FLAGS:-} --spread ${SPREAD:-all}
    environment:
      RECIPE_FILE: ${RECIPE_FILE:-}
      DATA: ${DATA:-}
      OPEN_TO: ${OPEN_TO:-}
      LOCKSTEP_CACHE: /state/downloads
      LOCKSTEP_LISTEN: 0.0.0.0:7420
      LOCKSTEP_HTTP: 0.0.0.0:7421
      LOCKSTEP_PUBLISH_TOKEN: /token/token
      # For `docker compose exec coordinator lockstep ...`.
      LOCKSTEP_TOKEN_FILE: /token/token
      LOCKSTEP_SHARED_MEMORY: /shared-memory
    ports:
      - ${OPEN_TO:-127.0.0.1}:7420:7420
      - 127.0.0.1:7421:7421
    volumes:
      - ${RECIPE_FILE:-./recipes}:/own/recipe.toml:ro
      - ${DATA:-./recipes}:/own/data:ro
      - state:/state
      - token:/token
      - shared-memory:/shared-memory
    healthcheck:
      test: [CMD, lockstep, status]
      interval: 10s
      timeout: 10s
      start_period: 30s

  worker:
    <<: *service
    command: worker --threads ${WORKER_THREADS:-1}
    environment:
      LOCKSTEP_COORDINATOR: coordinator:7420
      LOCKSTEP_TOKEN_FILE: /token/token
      LOCKSTEP_SHARED_MEMORY: /shared-memory
    volumes:
      - token:/token:ro
      - shared-memory:/shared-memory
    deploy:
      replicas: 2

volumes:
  state:
  token:
  # Each container's own /dev/shm is private and small.
  shared-memory:
    driver_opts: { type: tmpfs, device: tmpfs, o: "uid=10001,gid=10001,mode=700" }
