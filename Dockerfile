# docker build -t weirgate .
# docker run -p 127.0.0.1:8080:8080 -v "$PWD/deploy:/etc/weirgate:ro" weirgate
#
# A published port is reached from the bridge's address: name that in the policy's trusted_proxies.

FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --features grpc --bin weirgate

# glibc, libgcc and root certificates, with no shell.
FROM gcr.io/distroless/cc-debian12
COPY --from=build /src/target/release/weirgate /usr/local/bin/weirgate
USER 65532:65532
ENV WEIRGATE_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/weirgate"]
CMD ["serve", "--policy", "/etc/weirgate/policy.toml", "--watch"]
