# Envoy in front of an application, asking weirgate about each request. See docs/envoy.md.
#
#   weirgate serve --policy policy.toml --grpc-listen 127.0.0.1:8081
#   envoy -c envoy.yaml

# Have Prometheus scrape /stats/prometheus here: the alert WeirgateUnchecked needs it. Keep it on
# loopback, since whoever can connect can also stop Envoy.
admin:
  address:
    socket_address: { address: 127.0.0.1, port_value: 9901 }

static_resources:
  listeners:
    - name: public
      address:
        socket_address: { address: 0.0.0.0, port_value: 8000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: public
                # The client is the peer, whatever X-Forwarded-For says. Behind load balancers
                # that append to that header, set xff_num_trusted_hops to their number.
                use_remote_address: true
                xff_num_trusted_hops: 0
                route_config:
                  virtual_hosts:
                    - name: app
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: app }
                      # The application must not be told a client's own claims.
                      request_headers_to_remove: [x-user-id, x-plan]
                      # One descriptor for each attribute, because Envoy leaves out a whole
                      # descriptor if one of its values is missing.
                      rate_limits:
                        - actions:
                            - remote_address: {}
                        - actions:
                            - request_headers: { header_name: ":method", descriptor_key: method }
                        - actions:
                            - request_headers:
                                { header_name: x-http-method-override, descriptor_key: x-http-method-override }
                        - actions:
                            - request_headers: { header_name: ":path", descriptor_key: path }
                        # For rules by "header:x-api-key".
                        - actions:
                            - request_headers: { header_name: x-api-key, descriptor_key: x-api-key }
                        # The user and the plan come from a verified token. Never take them from
                        # a request header, which the client can set.
                        - actions:
                            - metadata:
                                descriptor_key: user
                                metadata_key:
                                  key: envoy.filters.http.jwt_authn
                                  path: [{ key: payload }, { key: sub }]
                        - actions:
                            - metadata:
                                descriptor_key: plan
                                metadata_key:
                                  key: envoy.filters.http.jwt_authn
                                  path: [{ key: payload }, { key: plan }]
                http_filters:
                  # Put your issuer and its keys here, or remove this filter if no rule is by user.
                  # A request without a valid token goes on as anonymous, so that it is limited too.
                  # The application must still authenticate it.
                  - name: envoy.filters.http.jwt_authn
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                      providers:
                        main:
                          issuer: https://auth.example.com
                          local_jwks: { filename: /etc/envoy/jwks.json }
                          payload_in_metadata: payload
                          forward: true
                      rules:
                        - match: { prefix: / }
                          requires:
                            requires_any:
                              requirements:
                                - provider_name: main
                                - allow_missing_or_failed: {}
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: weirgate
                      # A request that has no answer by then is admitted. A busy server can miss
                      # Envoy's default of 0.02s.
                      timeout: 1s
                      # With true, such a request gets a 500 instead.
                      failure_mode_deny: false
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: weirgate }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: weirgate
      type: STRICT_DNS
      connect_timeout: 1s
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      # By default Envoy fails, and so admits, each check beyond 1,024 at a time.
      circuit_breakers:
        thresholds:
          - { max_requests: 1000000, max_pending_requests: 1000000 }
      load_assignment:
        cluster_name: weirgate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8081 }

    - name: app
      type: STRICT_DNS
      connect_timeout: 1s
      load_assignment:
        cluster_name: app
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }
