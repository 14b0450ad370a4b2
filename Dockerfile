FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && mv target/release/lockstep /lockstep && rm -rf target

FROM debian:bookworm-slim
COPY --from=build /lockstep /usr/local/bin/lockstep
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN install -d -o 10001 -g 10001 -m 700 /state /token /shared-memory
USER 10001:10001
WORKDIR /state
ENV LOCKSTEP_STATE=/state
ENTRYPOINT ["lockstep"]
CMD ["--help"]
